//! Operations and reductions.

use std::fmt;

macro_rules! named {
    ($(#[$doc:meta])* $type:ident { $($(#[$vdoc:meta])* $variant:ident = $code:literal, $name:literal;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $type {
            $($(#[$vdoc])* $variant = $code,)*
        }

        impl $type {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name in messages, spans and flags.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }
    };
}
pub(crate) use named;

named! {
    /// How the elements of different ranks are combined.
    #[non_exhaustive]
    Op {
        /// The sum. Integers wrap on overflow. For `bool`, logical or.
        Sum = 1, "sum";
        /// The sum, divided once by the number of ranks. Integers round towards zero.
        Mean = 2, "mean";
        /// The product. Integers wrap on overflow. For `bool`, logical and.
        Product = 3, "product";
        /// The minimum, which is NaN if any input is. For `bool`, logical and.
        Min = 4, "min";
        /// The maximum, which is NaN if any input is. For `bool`, logical or.
        Max = 5, "max";
        /// Bitwise and.
        And = 6, "and";
        /// Bitwise or.
        Or = 7, "or";
        /// Bitwise exclusive or.
        Xor = 8, "xor";
    }
}

named! {
    /// What a call does. Matches on it have no default, so that the compiler finds each place that
    /// a new operation must be added to.
    Operation {
        /// Every rank gets the reduction of all inputs.
        AllReduce = 1, "all-reduce";
        /// No rank returns before all have called.
        Barrier = 2, "barrier";
        /// The root gets the reduction of all inputs.
        Reduce = 3, "reduce";
        /// Every rank gets the root's values.
        Broadcast = 4, "broadcast";
        /// Every rank gets the one source's tensor, with its shape and type.
        BroadcastTensor = 5, "broadcast-tensor";
        /// Every rank gets all inputs, in rank order.
        AllGather = 6, "all-gather";
        /// An all-gather with a count for each rank.
        AllGatherUneven = 7, "all-gather-uneven";
        /// The root gets all inputs, in rank order.
        Gather = 8, "gather";
        /// A gather with a count for each rank.
        GatherUneven = 9, "gather-uneven";
        /// Each rank gets its block of the root's input.
        Scatter = 10, "scatter";
        /// A scatter with a count for each rank.
        ScatterUneven = 11, "scatter-uneven";
        /// Each rank gets its block of the reduction of all inputs.
        ReduceScatter = 12, "reduce-scatter";
        /// A reduce-scatter with a count for each rank.
        ReduceScatterUneven = 13, "reduce-scatter-uneven";
        /// Each rank gets its block of every input.
        AllToAll = 14, "all-to-all";
        /// An all-to-all with a count for each pair of ranks.
        AllToAllUneven = 15, "all-to-all-uneven";
        /// Sends a message to one rank.
        Send = 16, "send";
        /// Receives a message from one rank.
        Receive = 17, "receive";
    }
}

// Tables are indexed by these numbers, so they must count up from 1.
const _: () = assert!(Operation::ALL[Operation::ALL.len() - 1] as usize == Operation::ALL.len());
