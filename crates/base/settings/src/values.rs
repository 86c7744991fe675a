//! Settings that are one of a few words.

use crate::parse::Parse;
use allrail_types::Error;
use std::fmt;

macro_rules! choice {
    ($(#[$doc:meta])* $type:ident { $($(#[$vdoc:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $type {
            $($(#[$vdoc])* $variant,)*
        }

        impl $type {
            /// Every choice.
            pub const ALL: &[Self] = &[$(Self::$variant),*];
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }

        impl std::str::FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                allrail_types::parse_name(text, Self::ALL).map_err(Error::invalid)
            }
        }

        impl Parse for $type {
            fn parse(text: &str) -> Result<Self, String> {
                // Whoever can type "on" and "off" will also type 1 and 0.
                let switch = bool::parse(text).ok().and_then(|on| if on { "on" } else { "off" }.parse().ok());
                switch.map_or_else(|| text.parse(), Ok).map_err(|error: Error| error.to_string())
            }
        }
    };
}

choice! {
    /// The rails that a rank offers.
    Transport {
        /// Shared memory to the peers that can share it, and to the others RDMA or else TCP.
        Auto = "auto",
        /// Only shared memory.
        Shm = "shm",
        /// Only TCP.
        Tcp = "tcp",
        /// Only RDMA.
        Rdma = "rdma",
        /// RDMA or else TCP, even within a host.
        Network = "network",
    }
}

choice! {
    /// Whether each rail's actor has a thread of its own.
    RailThreads {
        /// If the host has cores to spare.
        Auto = "auto",
        /// Always.
        On = "on",
        /// Never: they share the scheduler's.
        Off = "off",
    }
}

choice! {
    /// Which ranks report start-up on standard error.
    Progress {
        /// Rank 0, and any other that has waited five seconds.
        Auto = "auto",
        /// Every rank.
        On = "on",
        /// None.
        Off = "off",
    }
}

choice! {
    /// How the hosts are cabled. Start-up fails if they do not have the cables for it.
    Shape {
        /// Detected at start-up.
        Auto = "auto",
        /// Each to every other.
        Mesh = "mesh",
        /// In a loop. Only neighbours get links, even if others could.
        Ring = "ring",
        /// In a line. Only neighbours get links, even if others could.
        Chain = "chain",
    }
}
