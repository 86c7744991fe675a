//! The types of elements, as the buffer protocol and DLPack state them.

use allrail::DType;
use std::fmt;

/// The type of a buffer's elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// One that has arithmetic.
    Number(DType),
    /// Any other, of this many bytes. It travels as bytes.
    Plain(usize),
}

const INT: u8 = 0;
const UINT: u8 = 1;
const FLOAT: u8 = 2;
const BFLOAT: u8 = 4;
const COMPLEX: u8 = 5;
const BOOL: u8 = 6;

/// Each type, its DLPack code and its name in NumPy and PyTorch.
const NUMBERS: [(DType, u8, &str); 15] = [
    (DType::Bool, BOOL, "bool"),
    (DType::U8, UINT, "uint8"),
    (DType::I8, INT, "int8"),
    (DType::U16, UINT, "uint16"),
    (DType::I16, INT, "int16"),
    (DType::U32, UINT, "uint32"),
    (DType::I32, INT, "int32"),
    (DType::U64, UINT, "uint64"),
    (DType::I64, INT, "int64"),
    (DType::F16, FLOAT, "float16"),
    (DType::BF16, BFLOAT, "bfloat16"),
    (DType::F32, FLOAT, "float32"),
    (DType::F64, FLOAT, "float64"),
    (DType::Complex64, COMPLEX, "complex64"),
    (DType::Complex128, COMPLEX, "complex128"),
];

/// Evaluates `$body` with `$T` as the element type of a [`Format`].
macro_rules! with_element {
    ($format:expr, $T:ident => $body:expr) => {
        with_element!($format, $T => $body; Bool bool, U8 u8, I8 i8, U16 u16, I16 i16, U32 u32,
            I32 i32, U64 u64, I64 i64, F16 allrail::f16, BF16 allrail::bf16, F32 f32, F64 f64,
            Complex64 allrail::Complex<f32>, Complex128 allrail::Complex<f64>)
    };
    ($format:expr, $T:ident => $body:expr; $($variant:ident $type:ty),*) => {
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
        let number = NUMBERS.iter().find(|number| number.1 == code && number.0.size() == size);
        number.map_or(Self::Plain(size), |number| Self::Number(number.0))
    }

    /// The type of `size` bytes that `text` describes in the syntax of `struct`.
    pub fn of_struct(text: &[u8], size: usize) -> Result<Self, String> {
        // The names of fields lie between colons.
        if text.split(|&byte| byte == b':').step_by(2).any(|types| types.contains(&b'O')) {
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
        let code = match letters {
            b"?" => BOOL,
            b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => INT,
            b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" => UINT,
            b"e" | b"f" | b"d" => FLOAT,
            b"Zf" | b"Zd" | b"F" | b"D" => COMPLEX,
            _ => return Ok(Self::Plain(size)),
        };
        Ok(Self::of_code(code, size))
    }

    /// DLPack's code for it, if it is a number.
    pub fn code(self) -> Option<u8> {
        self.number().map(|number| number.1)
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

    fn number(self) -> Option<&'static (DType, u8, &'static str)> {
        NUMBERS.iter().find(|number| self == Self::Number(number.0))
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number() {
            Some(number) => f.write_str(number.2),
            None => write!(f, "{}-byte plain data", self.size()),
        }
    }
}
