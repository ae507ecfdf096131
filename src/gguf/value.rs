//! Metadata values and their encoding.

use std::borrow::Cow;
use std::fmt;

use super::cursor::Cursor;

macro_rules! value_types {
    ($($variant:ident($number:ty) = $id:literal $name:literal,)*) => {
        /// The type of a metadata value, numbered as in a file.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum ValueType {
            $($variant = $id,)*
            Bool = 7,
            String = 8,
            Array = 9,
        }

        /// A metadata value.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Value {
            $(#[doc = concat!("GGUF's `", $name, "`.")] $variant($number),)*
            /// GGUF's `BOOL`.
            Bool(bool),
            /// GGUF's `STRING`. It should be UTF-8, but files exist where it is not.
            String(Vec<u8>),
            /// GGUF's `ARRAY`.
            Array(Array),
        }

        impl ValueType {
            fn read(cursor: &mut Cursor) -> Result<Self, String> {
                let at = cursor.position;
                match cursor.u32()? {
                    $($id => Ok(Self::$variant),)*
                    7 => Ok(Self::Bool),
                    8 => Ok(Self::String),
                    9 => Ok(Self::Array),
                    other => Err(format!("unknown value type {other} at offset {at}")),
                }
            }

            /// From a name such as `u32` or `str`.
            pub fn from_short_name(name: &str) -> Option<Self> {
                match name {
                    $(stringify!($number) => Some(Self::$variant),)*
                    "int" => Some(Self::U32),
                    "float" => Some(Self::F32),
                    "bool" => Some(Self::Bool),
                    "str" => Some(Self::String),
                    _ => None,
                }
            }

            /// A value of this type from text. Arrays have no such form.
            pub fn parse(self, text: &str) -> Option<Value> {
                match self {
                    $(Self::$variant => text.parse().ok().map(Value::$variant),)*
                    Self::Bool => text.parse().ok().map(Value::Bool),
                    Self::String => Some(text.into()),
                    Self::Array => None,
                }
            }

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                    Self::Bool => "BOOL",
                    Self::String => "STRING",
                    Self::Array => "ARRAY",
                }
            }

            /// The size of a value; for strings and arrays, the least size.
            fn min_bytes(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$number>(),)*
                    Self::Bool => 1,
                    Self::String | Self::Array => 8,
                }
            }
        }

        impl Value {
            pub(crate) fn value_type(&self) -> ValueType {
                match self {
                    $(Self::$variant(_) => ValueType::$variant,)*
                    Self::Bool(_) => ValueType::Bool,
                    Self::String(_) => ValueType::String,
                    Self::Array(_) => ValueType::Array,
                }
            }

            fn read_as(ty: ValueType, cursor: &mut Cursor) -> Result<Self, String> {
                Ok(match ty {
                    $(ValueType::$variant => Self::$variant(<$number>::from_le_bytes(cursor.array()?)),)*
                    ValueType::Bool => Self::Bool(cursor.array()? != [0]),
                    ValueType::String => Self::String(cursor.string()?.to_vec()),
                    ValueType::Array => Self::Array(Array::read(cursor)?),
                })
            }

            fn write_untyped(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(number) => out.extend(number.to_le_bytes()),)*
                    Self::Bool(flag) => out.push(u8::from(*flag)),
                    Self::String(bytes) => write_string(bytes, out),
                    Self::Array(array) => {
                        out.extend((array.element as u32).to_le_bytes());
                        out.extend((array.len as u64).to_le_bytes());
                        out.extend(&array.encoded);
                    }
                }
            }
        }

        /// Numbers and text as they are; an array as its type and length.
        impl fmt::Display for Value {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(number) => number.fmt(f),)*
                    Self::Bool(flag) => flag.fmt(f),
                    Self::String(bytes) => String::from_utf8_lossy(bytes).fmt(f),
                    Self::Array(array) => write!(f, "{} × {}", array.len, array.element.name()),
                }
            }
        }

        $(
            impl From<$number> for Value {
                fn from(number: $number) -> Self {
                    Self::$variant(number)
                }
            }
        )*
    };
}

value_types! {
    U8(u8) = 0 "UINT8",
    I8(i8) = 1 "INT8",
    U16(u16) = 2 "UINT16",
    I16(i16) = 3 "INT16",
    U32(u32) = 4 "UINT32",
    I32(i32) = 5 "INT32",
    F32(f32) = 6 "FLOAT32",
    U64(u64) = 10 "UINT64",
    I64(i64) = 11 "INT64",
    F64(f64) = 12 "FLOAT64",
}

pub(super) fn write_string(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend((bytes.len() as u64).to_le_bytes());
    out.extend(bytes);
}

impl Value {
    /// Reads a type, then a value of that type.
    pub(super) fn read(cursor: &mut Cursor) -> Result<Self, String> {
        Self::read_as(ValueType::read(cursor)?, cursor)
    }

    /// GGUF's name for the value's type, such as `UINT32`.
    pub fn type_name(&self) -> &'static str {
        self.value_type().name()
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        out.extend((self.value_type() as u32).to_le_bytes());
        self.write_untyped(out);
    }

    /// The value, if it is an integer of any width.
    pub fn as_integer(&self) -> Option<i128> {
        Some(match *self {
            Self::U8(n) => n.into(),
            Self::I8(n) => n.into(),
            Self::U16(n) => n.into(),
            Self::I16(n) => n.into(),
            Self::U32(n) => n.into(),
            Self::I32(n) => n.into(),
            Self::U64(n) => n.into(),
            Self::I64(n) => n.into(),
            _ => return None,
        })
    }

    /// The value, if it is a string. Bytes that are not UTF-8 are replaced.
    pub fn as_text(&self) -> Option<Cow<'_, str>> {
        if let Self::String(bytes) = self {
            Some(String::from_utf8_lossy(bytes))
        } else {
            None
        }
    }

    /// An array of `items`, which are all of type `element`.
    pub(crate) fn array<T: Into<Self>>(element: ValueType, items: impl IntoIterator<Item = T>) -> Self {
        let mut array = Array {
            element,
            len: 0,
            encoded: Vec::new(),
        };
        for item in items.into_iter().map(T::into) {
            assert_eq!(item.value_type(), element);
            item.write_untyped(&mut array.encoded);
            array.len += 1;
        }
        Self::Array(array)
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Bool(flag)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::String(text.into())
    }
}

/// In JSON, a value is a number, a boolean, a string or a list, as `gguf-dump --json` gives it.
impl serde::Serialize for Value {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Array(array) => serializer.collect_seq(array.iter()),
            Self::String(_) => self.as_text().serialize(serializer),
            Self::Bool(flag) => flag.serialize(serializer),
            Self::F32(number) => f64::from(*number).serialize(serializer),
            Self::F64(number) => number.serialize(serializer),
            integer => integer.as_integer().serialize(serializer),
        }
    }
}

/// Values of one type. They stay encoded, so a vocabulary costs one allocation and no more memory than in the file.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub(crate) element: ValueType,
    len: usize,
    encoded: Vec<u8>,
}

impl Array {
    fn read(cursor: &mut Cursor) -> Result<Self, String> {
        let element = ValueType::read(cursor)?;
        let len = cursor.count("array elements", element.min_bytes())?;
        let start = cursor.position;
        match element {
            ValueType::Array => {
                return Err(format!(
                    "an array of arrays at offset {start}, which llama.cpp does not allow"
                ));
            }
            ValueType::String => (0..len).try_for_each(|_| cursor.string().map(drop))?,
            _ => drop(cursor.take((len * element.min_bytes()) as u64)?),
        }
        Ok(Self {
            element,
            len,
            encoded: cursor.since(start).to_vec(),
        })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The elements, in order.
    pub fn iter(&self) -> impl Iterator<Item = Value> {
        let mut cursor = Cursor::new(&self.encoded);
        std::iter::from_fn(move || Value::read_as(self.element, &mut cursor).ok())
    }
}

/// A Rust type that a metadata value can be read as.
pub(crate) trait FromValue: Sized {
    /// What the value must be, for an error message.
    fn expected() -> String;
    fn from_value(value: &Value) -> Option<Self>;
}

macro_rules! from_value {
    ($($target:ty: $expected:literal, $convert:expr;)*) => {$(
        impl FromValue for $target {
            fn expected() -> String {
                $expected.into()
            }

            fn from_value(value: &Value) -> Option<Self> {
                $convert(value)
            }
        }
    )*};
}

from_value! {
    u32: "a whole number below 2^32", |value: &Value| value.as_integer()?.try_into().ok();
    usize: "a whole number below 2^32", |value| u32::from_value(value).map(|number| number as usize);
    f32: "a FLOAT32", |value: &Value| if let Value::F32(number) = *value { Some(number) } else { None };
    bool: "a BOOL", |value: &Value| if let Value::Bool(flag) = *value { Some(flag) } else { None };
    String: "a STRING", |value: &Value| value.as_text().map(Cow::into_owned);
}

impl<T: FromValue> FromValue for Vec<T> {
    fn expected() -> String {
        format!("an array, each element {}", T::expected())
    }

    fn from_value(value: &Value) -> Option<Self> {
        let Value::Array(array) = value else { return None };
        array.iter().map(|item| T::from_value(&item)).collect()
    }
}
