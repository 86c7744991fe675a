//! How ranks and names are written for people, and read from them.

use crate::Rank;
use std::fmt;

/// Displays ascending ranks as `rank 3` or `ranks 0 and 2-7`.
#[derive(Clone, Copy, Debug)]
pub struct Ranks<'a>(pub &'a [Rank]);

impl fmt::Display for Ranks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::new();
        for run in self.0.chunk_by(|a, b| a.checked_add(1) == Some(*b)) {
            match run {
                [first, _, .., last] => parts.push(format!("{first}-{last}")),
                short => parts.extend(short.iter().map(Rank::to_string)),
            }
        }
        let noun = if self.0.len() == 1 { "rank" } else { "ranks" };
        match parts.as_slice() {
            [] => f.write_str("no rank"),
            [only] => write!(f, "{noun} {only}"),
            [rest @ .., last] => write!(f, "{noun} {} and {last}", rest.join(", ")),
        }
    }
}

/// A number with its noun, such as `1 rank` or `2 ranks`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Finds the choice that `text` names, ignoring case, spaces, hyphens and underscores.
pub fn parse_name<T: Copy + fmt::Display>(text: &str, choices: &[T]) -> Result<T, String> {
    let fold = |name: &str| {
        name.to_lowercase().replace(|c: char| c.is_whitespace() || "-_".contains(c), "")
    };
    let names: Vec<String> = choices.iter().map(T::to_string).collect();
    match names.iter().position(|name| fold(name) == fold(text)) {
        Some(index) => Ok(choices[index]),
        None => Err(format!("expected one of {}", names.join(", "))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Operation;

    #[test]
    fn ranks_collapse_into_runs() {
        assert_eq!(Ranks(&[3]).to_string(), "rank 3");
        assert_eq!(Ranks(&[1, 2]).to_string(), "ranks 1 and 2");
        assert_eq!(Ranks(&[0, 2, 3, 4, 5, 6, 7]).to_string(), "ranks 0 and 2-7");
        assert_eq!(Ranks(&[0, 1, 2, 4, 9]).to_string(), "ranks 0-2, 4 and 9");
    }

    #[test]
    fn names_are_read_as_typed() {
        let choices = [Operation::AllReduce, Operation::Barrier];
        assert_eq!(parse_name(" All_Reduce\r\n", &choices), Ok(Operation::AllReduce));
        assert_eq!(parse_name("sum", &choices).unwrap_err(), "expected one of all-reduce, barrier");
    }
}
