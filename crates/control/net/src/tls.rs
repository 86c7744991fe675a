//! Mutual TLS under one certificate authority.

use allrail_types::{Error, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};
use std::io;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

/// The first byte of every TLS connection.
const HANDSHAKE: u8 = 0x16;

/// A process's certificate, and the authority that must have signed its peers'.
#[derive(Clone)]
pub struct Tls(TlsConnector, TlsAcceptor);

type Problem = Box<dyn std::error::Error>;

impl Tls {
    /// Reads `ca.crt`, `tls.crt` and `tls.key` from `folder`, as a Kubernetes secret has them.
    pub fn load(folder: &Path) -> Result<Self> {
        Self::read(|name| std::fs::read(folder.join(name))).map_err(|problem| {
            Error::invalid(format!("ALLRAIL_TLS is {:?}: {problem}", folder.display().to_string()))
        })
    }

    /// Like [`load`](Self::load), but gets each file's contents from `open`.
    pub fn read(open: impl Fn(&str) -> io::Result<Vec<u8>>) -> Result<Self, Problem> {
        let open = |name| open(name).map_err(|cause| format!("cannot read {name}: {cause}"));
        let certificates = |name| -> Result<Vec<_>, Problem> {
            match CertificateDer::pem_slice_iter(&open(name)?).collect::<Result<Vec<_>, _>>() {
                Ok(all) if all.is_empty() => Err(format!("{name} has no PEM certificate").into()),
                all => Ok(all.map_err(|cause| format!("cannot read {name}: {cause}"))?),
            }
        };
        let mut roots = RootCertStore::empty();
        for root in certificates("ca.crt")? {
            roots.add(root).map_err(|cause| format!("cannot use ca.crt: {cause}"))?;
        }
        let roots = Arc::new(roots);
        let chain = certificates("tls.crt")?;
        let key = PrivateKeyDer::from_pem_slice(&open("tls.key")?)
            .map_err(|cause| format!("cannot read tls.key: {cause}"))?;
        let provider = tls_provider();
        let clients =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
        // Every process is both a client and a server, so check now that the certificate allows
        // both.
        let servers = SignedByCa(roots, provider.signature_verification_algorithms);
        clients
            .verify_client_cert(&chain[0], &chain[1..], UnixTime::now())
            .and(servers.check(&chain[0], &chain[1..], UnixTime::now()))
            .map_err(|cause| {
                format!("ca.crt does not vouch for tls.crt as client and server: {cause}")
            })?;
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(clients)
            .with_single_cert(chain.clone(), key.clone_key())
            .map_err(|cause| format!("tls.key does not go with tls.crt: {cause}"))?;
        server.send_tls13_tickets = 0;
        server.alpn_protocols = vec![b"h2".to_vec()];
        let client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(servers))
            .with_client_auth_cert(chain, key)?;
        Ok(Self(Arc::new(client).into(), Arc::new(server).into()))
    }
}

impl std::fmt::Debug for Tls {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Tls(..)")
    }
}

/// The cryptography provider for all of allrail's TLS.
#[allow(deprecated, reason = "the provider with post-quantum exchange takes minutes to build")]
pub fn tls_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Whether a connection failed because one end rejected the other's TLS, or only one end uses TLS.
pub fn is_tls_refusal(cause: &io::Error) -> bool {
    cause.get_ref().is_some_and(|inner| inner.is::<rustls::Error>())
}

/// Accepts any server whose certificate the authority has signed, whatever name it has. Addresses
/// are discovered at run time, so no certificate could list them. The token's handshake shows which
/// member the server is.
#[derive(Debug)]
struct SignedByCa(Arc<RootCertStore>, WebPkiSupportedAlgorithms);

type Checked<T> = Result<T, rustls::Error>;

impl SignedByCa {
    fn check(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Checked<()> {
        let own = ParsedCertificate::try_from(own)?;
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &own, &self.0, chain, now, self.1.all,
        )
    }
}

impl ServerCertVerifier for SignedByCa {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Checked<ServerCertVerified> {
        self.check(own, chain, now).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &self.1)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.1)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.1.supported_schemes()
    }
}

/// A connection, with or without TLS.
pub enum Stream {
    /// A connection without TLS.
    Plain(TcpStream),
    /// A connection with TLS.
    Secure(Box<TlsStream<TcpStream>>),
}

impl Stream {
    /// Wraps a dialled `stream`. With `tls`, runs the client's side of the handshake.
    pub async fn connect(stream: TcpStream, tls: Option<&Tls>) -> io::Result<Self> {
        let Some(tls) = tls else { return Ok(Self::Plain(stream)) };
        let name = ServerName::from(stream.peer_addr()?.ip());
        Ok(Self::Secure(Box::new(tls.0.connect(name, stream).await?.into())))
    }

    /// Wraps an accepted `stream`. With `tls`, runs the server's side of the handshake.
    pub async fn accept(stream: TcpStream, tls: Option<&Tls>) -> io::Result<Self> {
        let Some(tls) = tls else { return Ok(Self::Plain(stream)) };
        Ok(Self::Secure(Box::new(tls.1.accept(stream).await?.into())))
    }

    /// Like [`accept`](Self::accept), but lets in a client without TLS, so that it can be told that
    /// it needs TLS.
    pub async fn accept_either(stream: TcpStream, tls: Option<&Tls>) -> io::Result<Self> {
        let mut first = [0];
        if tls.is_some() {
            stream.peek(&mut first).await?;
        }
        Self::accept(stream, tls.filter(|_| first == [HANDSHAKE])).await
    }

    /// The underlying socket.
    pub fn socket(&self) -> &TcpStream {
        match self {
            Self::Plain(stream) => stream,
            Self::Secure(stream) => stream.get_ref().0,
        }
    }
}

macro_rules! forward {
    ($name:ident($($argument:ident: $type:ty)?) -> $output:ty) => {
        fn $name(self: Pin<&mut Self>, context: &mut Context<'_>, $($argument: $type)?) -> Poll<io::Result<$output>> {
            match self.get_mut() {
                Self::Plain(stream) => Pin::new(stream).$name(context, $($argument)?),
                Self::Secure(stream) => Pin::new(stream).$name(context, $($argument)?),
            }
        }
    };
}

impl AsyncRead for Stream {
    forward!(poll_read(buffer: &mut ReadBuf<'_>) -> ());
}

impl AsyncWrite for Stream {
    forward!(poll_write(bytes: &[u8]) -> usize);
    forward!(poll_flush() -> ());
    forward!(poll_shutdown() -> ());
}
