//! Carries a gRPC connection through other members, when no direct route works.
//!
//! Each hop is a gRPC connection of its own, with the job's token and TLS.

use allrail_proto::Passage;
use futures_util::{Stream, stream};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tonic::Streaming;

pub const CHUNK_BYTES: usize = 16 << 10;
/// How long opening a tunnel may take, before stretching.
pub const OPEN_LIMIT: Duration = Duration::from_secs(5);

/// Turns what `reader` gives into a stream of messages.
pub fn read_chunks(reader: impl AsyncRead + Unpin) -> impl Stream<Item = Passage> {
    stream::unfold(reader, |mut reader| async {
        let mut bytes = Vec::with_capacity(CHUNK_BYTES);
        reader.read_buf(&mut bytes).await.ok().filter(|&count| count > 0)?;
        Some((Passage { bytes, ..Passage::default() }, reader))
    })
}

/// Writes the bytes of each incoming message to `writer`, until either side ends.
pub async fn write_chunks(mut incoming: Streaming<Passage>, mut writer: impl AsyncWrite + Unpin) {
    while let Ok(Some(Passage { bytes, .. })) = incoming.message().await
        && writer.write_all(&bytes).await.is_ok()
        && writer.flush().await.is_ok()
    {}
    let _ = writer.shutdown().await;
}
