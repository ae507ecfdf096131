//! The typed values of GGUF metadata, and their encoding in a file.
//!
//! A [`Value`] is a number, a boolean, a string, or an [`Array`] of one of those. `reader.rs` decodes values and
//! `header.rs` encodes them. The rest of ggmill reads them as Rust types, through [`FromValue`].

use std::borrow::Cow;
use std::fmt;

use super::cursor::Cursor;

/// Defines [`ValueType`] and [`Value`], with every method that needs a case for each numeric type. A row has the form
/// `Variant(rust_type) = id "GGUF_NAME",`. Booleans, strings and arrays are written out in the macro itself.
macro_rules! value_types {
    ($($variant:ident($number:ty) = $id:literal $name:literal,)*) => {
        /// The type of a metadata value. The discriminants are the ids that stand for the types in a file.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum ValueType {
            $($variant = $id,)*
            Bool = 7,
            String = 8,
            Array = 9,
        }

        /// The value of one key in a GGUF file's metadata.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Value {
            $(#[doc = concat!("A number of GGUF's type `", $name, "`.")] $variant($number),)*
            /// A value of GGUF's type `BOOL`.
            Bool(bool),
            /// The bytes of a GGUF `STRING`. They should be UTF-8, but files exist in which they are not.
            String(Vec<u8>),
            /// A GGUF `ARRAY`, whose elements all have one type.
            Array(Array),
        }

        impl ValueType {
            /// Reads the `u32` id of a type.
            fn read(cursor: &mut Cursor) -> Result<Self, String> {
                let offset = cursor.position;
                match cursor.u32()? {
                    $($id => Ok(Self::$variant),)*
                    7 => Ok(Self::Bool),
                    8 => Ok(Self::String),
                    9 => Ok(Self::Array),
                    other => Err(format!("unknown value type {other} at offset {offset}")),
                }
            }

            /// Looks up a type by the name that a user gives it on the command line, such as `u32` or `str`.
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

            /// Parses `text` as a value of this type. Arrays have no text form, so they give `None`.
            pub fn parse(self, text: &str) -> Option<Value> {
                match self {
                    $(Self::$variant => text.parse().ok().map(Value::$variant),)*
                    Self::Bool => text.parse().ok().map(Value::Bool),
                    Self::String => Some(text.into()),
                    Self::Array => None,
                }
            }

            /// Returns GGUF's name for the type, such as `UINT32`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                    Self::Bool => "BOOL",
                    Self::String => "STRING",
                    Self::Array => "ARRAY",
                }
            }

            /// Returns the size in bytes of an encoded value. For strings and arrays, this is a lower bound.
            fn min_encoded_len(self) -> usize {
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

            /// Reads a value whose type is already known.
            fn read_as(ty: ValueType, cursor: &mut Cursor) -> Result<Self, String> {
                Ok(match ty {
                    $(ValueType::$variant => Self::$variant(<$number>::from_le_bytes(cursor.array()?)),)*
                    ValueType::Bool => Self::Bool(cursor.array()? != [0]),
                    ValueType::String => Self::String(cursor.string()?.to_vec()),
                    ValueType::Array => Self::Array(Array::read(cursor)?),
                })
            }

            /// Appends the encoded value without its type's id, which is how an array stores its elements.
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

        /// Shows a number, boolean or string as it is, and an array as its length and element type.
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

/// Appends a GGUF string: a `u64` length, and then the bytes.
pub(super) fn write_string(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend((bytes.len() as u64).to_le_bytes());
    out.extend(bytes);
}

impl Value {
    /// Reads the id of a type, and then a value of that type.
    pub(super) fn read(cursor: &mut Cursor) -> Result<Self, String> {
        Self::read_as(ValueType::read(cursor)?, cursor)
    }

    /// Returns GGUF's name for the value's type, such as `UINT32`.
    pub fn type_name(&self) -> &'static str {
        self.value_type().name()
    }

    /// Appends the id of the value's type, and then the encoded value.
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        out.extend((self.value_type() as u32).to_le_bytes());
        self.write_untyped(out);
    }

    /// Returns the value if it is an integer of any width.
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

    /// Returns the value if it is a string. Bytes that are not UTF-8 are replaced by U+FFFD.
    pub fn as_text(&self) -> Option<Cow<'_, str>> {
        if let Self::String(bytes) = self {
            Some(String::from_utf8_lossy(bytes))
        } else {
            None
        }
    }

    /// Makes an array of `items`. It panics if any of them is not of the type `element`.
    pub(crate) fn array<T: Into<Self>>(element: ValueType, items: impl IntoIterator<Item = T>) -> Self {
        let mut array = Array {
            element,
            len: 0,
            encoded: Vec::new(),
        };
        for item in items {
            let item: Self = item.into();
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

/// An array of metadata values of one type. The elements stay encoded, so even a vocabulary takes one allocation, and
/// no more memory than it does in the file.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    /// The type of the elements.
    pub(crate) element: ValueType,
    len: usize,
    /// The elements one after another, as they are encoded in a file.
    encoded: Vec<u8>,
}

impl Array {
    /// Reads the element type, the length and the elements. Their bytes are checked and copied, but not decoded.
    fn read(cursor: &mut Cursor) -> Result<Self, String> {
        let element = ValueType::read(cursor)?;
        let len = cursor.count("array elements", element.min_encoded_len())?;
        let start = cursor.position;
        match element {
            ValueType::Array => {
                return Err(format!(
                    "an array of arrays at offset {start}, which llama.cpp does not allow"
                ));
            }
            ValueType::String => {
                for _ in 0..len {
                    cursor.string()?;
                }
            }
            fixed_size => {
                cursor.take((len * fixed_size.min_encoded_len()) as u64)?;
            }
        }
        Ok(Self {
            element,
            len,
            encoded: cursor.since(start).to_vec(),
        })
    }

    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the array has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Iterates over the elements in order, and decodes each as it is reached.
    pub fn iter(&self) -> impl Iterator<Item = Value> {
        let mut cursor = Cursor::new(&self.encoded);
        std::iter::from_fn(move || Value::read_as(self.element, &mut cursor).ok())
    }
}

/// A Rust type that a metadata value can be read as.
pub(crate) trait FromValue: Sized {
    /// Describes the values that can be read as this type, such as "a STRING", for an error message.
    fn expected() -> String;
    /// Converts `value`, or returns `None` if it has the wrong type or is out of range.
    fn from_value(value: &Value) -> Option<Self>;
}

/// Implements [`FromValue`] from rows of the form `Type: "what the value must be", conversion;`.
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
    u8: "a byte", |value: &Value| value.as_integer().filter(|number| (-128..256).contains(number)).map(|byte| byte as u8);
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
