//! What the buffers of one step of a reduction hold.

/// What one buffer holds: one rank's input, or the partial result of several inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    /// How many ranks' inputs are in it.
    pub inputs: u32,
    /// Whether it holds 16-bit floats as `f32`. Other types ignore this.
    pub wide: bool,
}

impl Form {
    /// One rank's input.
    pub const INPUT: Self = Self { inputs: 1, wide: false };
}

/// The forms of a step's sources and of its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operands {
    /// The first source.
    pub first: Form,
    /// Each of the others.
    pub rest: Form,
    /// The result.
    pub result: Form,
    /// The size of the group. A mean is complete when its result has this many inputs.
    pub ranks: u32,
}

impl Operands {
    /// A step whose sources are inputs, and whose result is complete.
    pub const fn all_inputs(ranks: u32) -> Self {
        let result = Form { inputs: ranks, wide: false };
        Self { first: Form::INPUT, rest: Form::INPUT, result, ranks }
    }

    #[inline(always)]
    pub(crate) fn is_complete(&self) -> bool {
        self.result.inputs == self.ranks
    }
}
