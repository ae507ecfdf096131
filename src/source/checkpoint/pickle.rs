//! Parses a Python pickle as plain data, for `torch` to find the tensors in.
//!
//! A pickle is a program for a small stack machine, and Python's own loader calls whatever functions it names. This
//! parser only records each such call as an [`Object`], and never runs anything. It supports the opcodes that a
//! `state_dict` needs.

use rustc_hash::FxHashMap;

use crate::gguf::cursor::Cursor;

/// The supported opcodes, under the names that Python's `pickletools` has for them.
mod opcode {
    pub const PROTO: u8 = 0x80;
    pub const FRAME: u8 = 0x95;
    pub const STOP: u8 = b'.';
    pub const MARK: u8 = b'(';

    pub const NONE: u8 = b'N';
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const BINFLOAT: u8 = b'G';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const BININT: u8 = b'J';
    pub const LONG1: u8 = 0x8a;
    pub const BINUNICODE: u8 = b'X';
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const SHORT_BINSTRING: u8 = b'U';

    pub const EMPTY_DICT: u8 = b'}';
    pub const EMPTY_LIST: u8 = b']';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const TUPLE: u8 = b't';
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE2: u8 = 0x86;
    pub const TUPLE3: u8 = 0x87;
    pub const APPEND: u8 = b'a';
    pub const APPENDS: u8 = b'e';
    pub const SETITEM: u8 = b's';
    pub const SETITEMS: u8 = b'u';

    pub const GLOBAL: u8 = b'c';
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const REDUCE: u8 = b'R';
    pub const NEWOBJ: u8 = 0x81;
    pub const BUILD: u8 = b'b';
    pub const BINPERSID: u8 = b'Q';

    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const MEMOIZE: u8 = 0x94;
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';
}

/// The limit on the objects in a pickle, which bounds its memory. A model of 100,000 tensors has about two million.
const MAX_OBJECTS: usize = 1 << 22;

const DAMAGED: &str = "its pickle is damaged";

/// An object's index in [`Pickle::objects`]. Objects refer to each other by index and do not contain each other, so
/// deep nesting in a file cannot overflow the call stack.
pub(super) type ObjectId = usize;

/// A Python object, in as much detail as is needed to find tensors.
pub(super) enum Object<'a> {
    /// A value that cannot be part of a tensor's description: `None`, a float, or a long integer that is no valid size.
    Other,
    /// An integer or a bool.
    Integer(i64),
    Text(&'a str),
    /// The items of a tuple or a list, or the alternating keys and values of a dict.
    Items(Vec<ObjectId>),
    /// A function or a class, given as its module and its name.
    Global(&'a str, &'a str),
    /// A call that Python would have made, with the tuple of its arguments.
    Call {
        function: ObjectId,
        arguments: ObjectId,
    },
    /// A reference to data outside the pickle, which is how PyTorch refers to a tensor's storage.
    PersistentId(ObjectId),
}

/// The state of the stack machine, with every object that it has built.
#[derive(Default)]
pub(super) struct Pickle<'a> {
    pub objects: Vec<Object<'a>>,
    stack: Vec<ObjectId>,
    /// The height of the stack at each MARK opcode that has not been consumed yet.
    marks: Vec<usize>,
    /// The objects that the pickle has saved under a number, so that it can refer to them again.
    memo: FxHashMap<u32, ObjectId>,
}

impl<'a> Pickle<'a> {
    /// Reads one pickle, up to its STOP opcode, and returns its top-level object. It may be called again for a pickle
    /// that follows, and the objects of earlier ones stay valid.
    pub fn read(&mut self, cursor: &mut Cursor<'a>) -> Result<ObjectId, String> {
        loop {
            if self.objects.len() + self.stack.len() + self.marks.len() + self.memo.len() > 2 * MAX_OBJECTS {
                return Err(format!("its pickle has more than {MAX_OBJECTS} objects"));
            }
            let code = cursor.u8()?;
            if code == opcode::STOP {
                self.memo.clear();
                return self.pop();
            }
            self.execute(code, cursor)?;
        }
    }

    /// Carries out one opcode, whose operands follow it in `cursor`.
    fn execute(&mut self, code: u8, cursor: &mut Cursor<'a>) -> Result<(), String> {
        match code {
            opcode::PROTO => {
                let _version = cursor.u8()?;
            }
            opcode::FRAME => {
                let _frame_len = cursor.u64()?;
            }
            opcode::MARK => self.marks.push(self.stack.len()),

            opcode::NONE => self.push(Object::Other),
            opcode::NEWTRUE => self.push(Object::Integer(1)),
            opcode::NEWFALSE => self.push(Object::Integer(0)),
            opcode::BINFLOAT => {
                let _float = cursor.take(8)?;
                self.push(Object::Other);
            }
            opcode::BININT1 => self.push(Object::Integer(cursor.u8()?.into())),
            opcode::BININT2 => self.push(Object::Integer(cursor.u16()?.into())),
            opcode::BININT => self.push(Object::Integer((cursor.u32()? as i32).into())),
            opcode::LONG1 => {
                let len = cursor.u8()?;
                self.push(long_integer(cursor.take(len.into())?));
            }
            opcode::BINUNICODE => {
                let len = cursor.u32()?;
                self.push(Object::Text(read_text(cursor, len.into())?));
            }
            opcode::SHORT_BINUNICODE | opcode::SHORT_BINSTRING => {
                let len = cursor.u8()?;
                self.push(Object::Text(read_text(cursor, len.into())?));
            }

            opcode::EMPTY_DICT | opcode::EMPTY_LIST | opcode::EMPTY_TUPLE => self.push(Object::Items(Vec::new())),
            opcode::TUPLE => {
                let items = self.pop_to_mark()?;
                self.push(Object::Items(items));
            }
            opcode::TUPLE1 | opcode::TUPLE2 | opcode::TUPLE3 => {
                let items = self.pop_many(usize::from(code - opcode::TUPLE1) + 1)?;
                self.push(Object::Items(items));
            }
            opcode::APPEND => {
                let item = self.pop_many(1)?;
                self.extend_top(item)?;
            }
            opcode::SETITEM => {
                let key_and_value = self.pop_many(2)?;
                self.extend_top(key_and_value)?;
            }
            opcode::APPENDS | opcode::SETITEMS => {
                let items = self.pop_to_mark()?;
                self.extend_top(items)?;
            }

            opcode::GLOBAL => {
                let module = read_line(cursor)?;
                let name = read_line(cursor)?;
                self.push(Object::Global(module, name));
            }
            opcode::STACK_GLOBAL => {
                let name = self.pop_text()?;
                let module = self.pop_text()?;
                self.push(Object::Global(module, name));
            }
            opcode::REDUCE | opcode::NEWOBJ => {
                let arguments = self.pop()?;
                let function = self.pop()?;
                match self.objects[function] {
                    // A `state_dict` is an `OrderedDict`, which is made empty and then filled like a plain dict.
                    Object::Global("collections", "OrderedDict") => self.push(Object::Items(Vec::new())),
                    _ => self.push(Object::Call { function, arguments }),
                }
            }
            opcode::BUILD => {
                let _attributes = self.pop()?;
            }
            opcode::BINPERSID => {
                let id = self.pop()?;
                self.push(Object::PersistentId(id));
            }

            opcode::BINPUT => self.memoize_top(cursor.u8()?.into())?,
            opcode::LONG_BINPUT => self.memoize_top(cursor.u32()?)?,
            opcode::MEMOIZE => self.memoize_top(self.memo.len() as u32)?,
            opcode::BINGET => self.push_memoized(cursor.u8()?.into())?,
            opcode::LONG_BINGET => self.push_memoized(cursor.u32()?)?,

            _ => {
                return Err(format!(
                    "its pickle has the opcode {code:#04x} at offset {}, which no file of tensors needs",
                    cursor.position - 1
                ));
            }
        }
        Ok(())
    }

    /// Stores a new object, and pushes it onto the stack.
    fn push(&mut self, object: Object<'a>) {
        self.stack.push(self.objects.len());
        self.objects.push(object);
    }

    fn pop(&mut self) -> Result<ObjectId, String> {
        self.stack.pop().ok_or_else(|| DAMAGED.into())
    }

    /// Pops an object that must be a string.
    fn pop_text(&mut self) -> Result<&'a str, String> {
        let id = self.pop()?;
        match self.objects[id] {
            Object::Text(text) => Ok(text),
            _ => Err(DAMAGED.into()),
        }
    }

    /// Pops the top `count` objects, and returns them in the order in which they were pushed.
    fn pop_many(&mut self, count: usize) -> Result<Vec<ObjectId>, String> {
        let height = self.stack.len().checked_sub(count).ok_or(DAMAGED)?;
        Ok(self.stack.split_off(height))
    }

    /// Pops every object that was pushed since the last mark, and the mark itself.
    fn pop_to_mark(&mut self) -> Result<Vec<ObjectId>, String> {
        match self.marks.pop() {
            Some(height) if height <= self.stack.len() => Ok(self.stack.split_off(height)),
            _ => Err(DAMAGED.into()),
        }
    }

    /// Appends `new_items` to the list or dict on top of the stack.
    fn extend_top(&mut self, new_items: Vec<ObjectId>) -> Result<(), String> {
        let top = *self.stack.last().ok_or(DAMAGED)?;
        let Object::Items(items) = &mut self.objects[top] else {
            return Err(DAMAGED.into());
        };
        items.extend(new_items);
        Ok(())
    }

    fn memoize_top(&mut self, key: u32) -> Result<(), String> {
        self.memo.insert(key, *self.stack.last().ok_or(DAMAGED)?);
        Ok(())
    }

    fn push_memoized(&mut self, key: u32) -> Result<(), String> {
        self.stack.push(*self.memo.get(&key).ok_or(DAMAGED)?);
        Ok(())
    }
}

/// Decodes an integer of any length in little-endian two's complement. One that is negative, or has eight bytes or
/// more, cannot be a size and becomes [`Object::Other`].
fn long_integer(bytes: &[u8]) -> Object<'static> {
    let is_negative = bytes.last().is_some_and(|&highest| highest >= 0x80);
    if is_negative || bytes.len() >= 8 {
        return Object::Other;
    }
    let mut padded = [0; 8];
    padded[..bytes.len()].copy_from_slice(bytes);
    Object::Integer(i64::from_le_bytes(padded))
}

fn read_text<'a>(cursor: &mut Cursor<'a>, len: u64) -> Result<&'a str, String> {
    str::from_utf8(cursor.take(len)?).map_err(|_| DAMAGED.into())
}

/// Reads up to and including a newline, and returns the text before it.
fn read_line<'a>(cursor: &mut Cursor<'a>) -> Result<&'a str, String> {
    let start = cursor.position;
    while cursor.u8()? != b'\n' {}
    let line = str::from_utf8(cursor.since(start)).map_err(|_| DAMAGED)?;
    Ok(line.trim_end())
}
