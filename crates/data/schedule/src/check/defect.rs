//! What the checker can find.

/// Why a set of schedules is wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Defect {
    /// Two steps of a rank touch one block, one writes it, and neither waits for the other.
    Race(String),
    /// Steps wait for each other, or for a message that nobody sends or receives.
    Deadlock(String),
    /// A step reads what was never written, writes the input, or mixes up blocks.
    Misuse(String),
    /// A contribution is missing or counted twice, or ranks would get different bits.
    WrongResult(String),
}
