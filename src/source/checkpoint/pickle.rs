//! Reads a Python pickle as data. Whatever it says to call is only written down, and never run.

use rustc_hash::FxHashMap;

use crate::gguf::cursor::Cursor;

/// An object's place in [`Pickle::objects`]. With no object inside another, no depth of nesting costs any stack.
pub(super) type Id = usize;

/// A model of 100,000 tensors has about two million.
const MAX_OBJECTS: usize = 1 << 22;

pub(super) enum Object<'a> {
    /// None, a float, or an integer too large to be a size.
    Other,
    Integer(i64),
    Text(&'a str),
    /// A tuple or a list; or a dictionary's keys and values, in turn.
    Items(Vec<Id>),
    /// A function or a class: its module and its name.
    Global(&'a str, &'a str),
    Call {
        function: Id,
        arguments: Id,
    },
    /// Stands for something that is stored outside the pickle.
    Persistent(Id),
}

#[derive(Default)]
pub(super) struct Pickle<'a> {
    pub objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    /// Heights of the stack.
    marks: Vec<usize>,
    memo: FxHashMap<u32, Id>,
}

const DAMAGED: &str = "its pickle is damaged";

fn text<'a>(cursor: &mut Cursor<'a>, len: u64) -> Result<&'a str, String> {
    str::from_utf8(cursor.take(len)?).map_err(|_| DAMAGED.into())
}

fn line<'a>(cursor: &mut Cursor<'a>) -> Result<&'a str, String> {
    let start = cursor.position;
    while cursor.u8()? != b'\n' {}
    str::from_utf8(cursor.since(start))
        .map(str::trim_end)
        .map_err(|_| DAMAGED.into())
}

impl<'a> Pickle<'a> {
    /// Reads up to the next STOP, and returns the object that was built.
    pub fn read(&mut self, cursor: &mut Cursor<'a>) -> Result<Id, String> {
        loop {
            if self.objects.len() + self.stack.len() + self.marks.len() + self.memo.len() > 2 * MAX_OBJECTS {
                return Err(format!("its pickle has more than {MAX_OBJECTS} objects"));
            }
            let opcode = cursor.u8()?;
            if opcode == b'.' {
                self.memo.clear();
                return self.pop();
            }
            if let Some(object) = self.step(opcode, cursor)? {
                self.stack.push(self.objects.len());
                self.objects.push(object);
            }
        }
    }

    fn pop(&mut self) -> Result<Id, String> {
        self.stack.pop().ok_or_else(|| DAMAGED.into())
    }

    /// The top `count` of the stack, or all since the last mark.
    fn pop_many(&mut self, count: Option<usize>) -> Result<Vec<Id>, String> {
        let start = count.map_or_else(|| self.marks.pop(), |count| self.stack.len().checked_sub(count));
        Ok(self
            .stack
            .split_off(start.filter(|&start| start <= self.stack.len()).ok_or(DAMAGED)?))
    }

    fn extend_top(&mut self, count: Option<usize>) -> Result<(), String> {
        let more = self.pop_many(count)?;
        let Some(Object::Items(items)) = self.stack.last().map(|&top| &mut self.objects[top]) else {
            return Err(DAMAGED.into());
        };
        items.extend(more);
        Ok(())
    }

    fn remember(&mut self, key: u32) -> Result<(), String> {
        self.memo.insert(key, *self.stack.last().ok_or(DAMAGED)?);
        Ok(())
    }

    fn recall(&mut self, key: u32) -> Result<(), String> {
        self.stack.push(*self.memo.get(&key).ok_or(DAMAGED)?);
        Ok(())
    }

    /// Returns the object that the opcode makes, if it makes one.
    fn step(&mut self, opcode: u8, cursor: &mut Cursor<'a>) -> Result<Option<Object<'a>>, String> {
        Ok(Some(match opcode {
            b'N' => Object::Other,
            b'G' => cursor.take(8).map(|_float| Object::Other)?,
            0x88 | 0x89 => Object::Integer((opcode == 0x88).into()),
            b'K' => Object::Integer(cursor.u8()?.into()),
            b'M' => Object::Integer(cursor.u16()?.into()),
            b'J' => Object::Integer((cursor.u32()? as i32).into()),
            0x8a => {
                let len = cursor.u8()?;
                match cursor.take(len.into())? {
                    digits if digits.len() < 8 && digits.last() < Some(&0x80) => {
                        Object::Integer(digits.iter().rfold(0, |number, &digit| number << 8 | i64::from(digit)))
                    }
                    _ => Object::Other,
                }
            }
            b'X' => Object::Text(cursor.u32().and_then(|len| text(cursor, len.into()))?),
            b'U' | 0x8c => Object::Text(cursor.u8().and_then(|len| text(cursor, len.into()))?),
            b'}' | b']' | b')' => Object::Items(Vec::new()),
            b't' => Object::Items(self.pop_many(None)?),
            0x85..=0x87 => Object::Items(self.pop_many(Some(usize::from(opcode - 0x84)))?),
            b'c' => Object::Global(line(cursor)?, line(cursor)?),
            0x93 => match [self.pop()?, self.pop()?].map(|id| &self.objects[id]) {
                [Object::Text(name), Object::Text(module)] => Object::Global(module, name),
                _ => return Err(DAMAGED.into()),
            },
            b'R' | 0x81 => {
                let [arguments, function] = [self.pop()?, self.pop()?];
                match self.objects[function] {
                    Object::Global("collections", "OrderedDict") => Object::Items(Vec::new()),
                    _ => Object::Call { function, arguments },
                }
            }
            b'Q' => Object::Persistent(self.pop()?),
            _ => return self.rearrange(opcode, cursor).map(|()| None),
        }))
    }

    /// The opcodes that make no object.
    fn rearrange(&mut self, opcode: u8, cursor: &mut Cursor) -> Result<(), String> {
        match opcode {
            0x80 => cursor.u8().map(|_protocol| ()),
            0x95 => cursor.u64().map(|_frame_length| ()),
            b'(' => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            b'q' => self.remember(cursor.u8()?.into()),
            b'r' => self.remember(cursor.u32()?),
            0x94 => self.remember(self.memo.len() as u32),
            b'h' => self.recall(cursor.u8()?.into()),
            b'j' => self.recall(cursor.u32()?),
            b'a' => self.extend_top(Some(1)),
            b's' => self.extend_top(Some(2)),
            b'e' | b'u' => self.extend_top(None),
            b'b' => self.pop().map(|_attributes| ()),
            _ => Err(format!(
                "its pickle has the opcode {opcode:#04x} at offset {}, which no file of tensors needs",
                cursor.position - 1
            )),
        }
    }
}
