//! The types of elements, as the buffer protocol and DLPack state them.

use allrail_types::{DType, NumberKind};
use std::fmt;

/// The type of a buffer's elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// One that has arithmetic.
    Number(DType),
    /// Any other, of this many bytes. It travels as bytes.
    Plain(usize),
}

/// Evaluates `$body` with `$T` as the element type of a [`Format`].
macro_rules! with_element {
    ($format:expr, $T:ident => $body:expr) => {
        allrail_types::element_types!(with_element $format, $T => $body;)
    };
    ($format:expr, $T:ident => $body:expr; $($variant:ident = $code:literal, $name:literal, $kind:ident, $type:ty;)*) => {
        match $format {
            $($crate::format::Format::Number(allrail::DType::$variant) => {
                type $T = $type;
                $body
            })*
            _ => {
                type $T = allrail::Plain<u8>;
                $body
            }
        }
    };
}
pub(crate) use with_element;

impl Format {
    /// The type with DLPack's `code`, of `size` bytes.
    pub fn of_code(code: u8, size: usize) -> Self {
        let numbers = DType::ALL.iter().copied().map(Self::Number);
        let mut found =
            numbers.filter(|number| number.code() == Some(code) && number.size() == size);
        found.next().unwrap_or(Self::Plain(size))
    }

    /// The type of `size` bytes that `text` describes in the syntax of `struct`.
    pub fn of_struct(text: &[u8], size: usize) -> Result<Self, String> {
        // The names of fields lie between colons.
        let mut types = text.split(|&byte| byte == b':').step_by(2);
        if text.contains(&b'O') && types.any(|types| types.contains(&b'O')) {
            return Err("holds Python objects".into());
        }
        let (foreign, letters) = match text {
            [b'<', letters @ ..] => (cfg!(target_endian = "big"), letters),
            [b'>' | b'!', letters @ ..] => (cfg!(target_endian = "little"), letters),
            [b'@' | b'=' | b'^', letters @ ..] | letters => (false, letters),
        };
        if foreign && size > 1 {
            return Err("is not in this machine's byte order".into());
        }
        let kind = match letters {
            b"?" => NumberKind::Bool,
            b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => NumberKind::Signed,
            b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" => NumberKind::Unsigned,
            b"e" | b"f" | b"d" => NumberKind::Float,
            b"Zf" | b"Zd" | b"F" | b"D" => NumberKind::Complex,
            _ => return Ok(Self::Plain(size)),
        };
        Ok(Self::of_code(kind as u8, size))
    }

    /// DLPack's code for it, if it is a number.
    pub fn code(self) -> Option<u8> {
        self.dtype().kind().map(|kind| kind as u8)
    }

    /// The type as which it travels.
    pub fn dtype(self) -> DType {
        match self {
            Self::Number(dtype) => dtype,
            Self::Plain(_) => DType::Opaque(1),
        }
    }

    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::Number(dtype) => dtype.size(),
            Self::Plain(size) => size,
        }
    }

    /// What its addresses must be multiples of.
    pub fn alignment(self) -> usize {
        with_element!(self, T => align_of::<T>())
    }
}

/// A number is shown by its name in NumPy and PyTorch.
impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = match self.dtype().kind() {
            None => return write!(f, "{}-byte plain data", self.size()),
            Some(NumberKind::Bool) => return f.write_str("bool"),
            Some(NumberKind::Signed) => "int",
            Some(NumberKind::Unsigned) => "uint",
            Some(NumberKind::Float) => "float",
            Some(NumberKind::BFloat) => "bfloat",
            Some(NumberKind::Complex) => "complex",
        };
        write!(f, "{prefix}{}", 8 * self.size())
    }
}
