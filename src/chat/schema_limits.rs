//! Limits on JSON schemas, checked before anything is compiled.
//!
//! A short schema can stand for a huge grammar: references are followed by recursion, and keywords that apply together
//! are multiplied out. So a schema is measured as if it were written out, with each reference replaced by its target
//! unless it is already inside that target.

use serde_json::{Map, Value as Json};

/// Schemas within schemas. Following a reference counts as a level.
const MAX_DEPTH: usize = 128;
/// Of all schemas of a request together.
const MAX_SIZE: usize = 200_000;
/// A text counts as one more value for each so many bytes.
const BYTES_PER_VALUE: usize = 64;
/// A regular expression is slow to compile, so each of its bytes counts as this many values.
const VALUES_PER_PATTERN_BYTE: usize = 4;
/// In one object, since compiling takes time that grows with their square.
const MAX_PROPERTIES: usize = 1000;
/// In one place: the values of an `enum`, or the options of an `anyOf` or `oneOf`.
const MAX_OPTIONS: usize = 5000;
/// Options that lead back to their own `anyOf` can be told apart only late, which multiplies the parser's work.
const MAX_RECURSIVE_OPTIONS: usize = 64;
/// Properties and items that the parser may have to expect at once, over all options.
const MAX_WIDTH: usize = 4000;
/// Each pair of them is checked for overlap.
const MAX_PATTERN_PROPERTIES: usize = 16;
const MAX_PATTERN_BYTES: usize = 2048;
/// JSON Schema has this many.
const MAX_TYPES: usize = 7;

fn check_limit(amount: usize, limit: usize, what: &str) -> Result<(), String> {
    if amount > limit {
        return Err(format!("the schema is over the limit of {limit} {what}"));
    }
    Ok(())
}

fn check_size(size: usize) -> Result<(), String> {
    check_limit(
        size,
        MAX_SIZE,
        "values, with its references and combinations written out",
    )
}

/// The number of values in `value`, in which nothing is taken for a reference.
pub(super) fn plain_size(value: &Json) -> usize {
    1 + match value {
        Json::String(text) => text.len() / BYTES_PER_VALUE,
        Json::Array(items) => items.iter().map(plain_size).sum(),
        Json::Object(members) => {
            let size = |(name, value): (&String, &Json)| name.len() / BYTES_PER_VALUE + plain_size(value);
            members.iter().map(size).sum()
        }
        _ => 0,
    }
}

/// Upper bounds on what a schema compiles to.
#[derive(Clone, Copy, Default)]
struct Extent {
    size: usize,
    /// The most options in any one place.
    options: usize,
    width: usize,
    /// The size of the schemas for unlisted properties and items, which are copied for each that another schema lists.
    open_size: usize,
    is_recursive: bool,
}

impl Extent {
    /// Takes in the schema of a property or an item.
    fn nest(&mut self, inner: Self) {
        self.size += inner.size;
        self.options = self.options.max(inner.options);
        self.width = self.width.max(inner.width);
        self.open_size += inner.open_size;
        self.is_recursive |= inner.is_recursive;
    }

    fn add_option(&mut self, option: Self) {
        self.size += option.size;
        self.options += option.options.max(1);
        self.width += option.width;
        self.open_size += option.open_size;
        self.is_recursive |= option.is_recursive;
    }

    /// Both must hold, so each option of one is combined with each option of the other.
    fn intersect(self, other: Self) -> Result<Self, String> {
        let copies_of = |one: Self, other: Self| {
            let mut copies = other.options.max(1);
            // A schema that refers to itself is unrolled to match the other's parts.
            if one.is_recursive && other.width > 0 {
                copies = other.size.max(if other.is_recursive { MAX_DEPTH } else { 1 });
            }
            one.size
                .saturating_mul(copies)
                .saturating_add(one.open_size.saturating_mul(other.width))
        };
        let size = copies_of(self, other).saturating_add(copies_of(other, self));
        check_size(size)?;
        let options = self.options.max(1).saturating_mul(other.options.max(1));
        check_limit(options, MAX_OPTIONS, "options in one place")?;
        Ok(Self {
            size,
            options,
            width: self.width + other.width,
            open_size: self.open_size + other.open_size,
            is_recursive: self.is_recursive || other.is_recursive,
        })
    }
}

struct Walk<'a> {
    root: &'a Json,
    /// The schemas that the walk is inside, outermost first.
    path: Vec<&'a Json>,
    /// The values seen so far, which bounds the time of the walk itself.
    visited: usize,
}

/// The subschemas of a keyword that has a list of them, or just one.
fn listed(value: &Json) -> &[Json] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

impl<'a> Walk<'a> {
    fn visit(&mut self, size: usize) -> Result<usize, String> {
        self.visited += size;
        check_size(self.visited)?;
        Ok(size)
    }

    /// A value of `const` or `enum` compiles to as many rules as it has parts.
    fn constant(&mut self, value: &Json) -> Result<Extent, String> {
        let size = self.visit(plain_size(value))?;
        let is_container = value.is_object() || value.is_array();
        if is_container {
            check_limit(size, MAX_PROPERTIES, "values in one constant")?;
        }
        Ok(Extent {
            size,
            width: usize::from(is_container),
            ..Extent::default()
        })
    }

    fn pattern(&mut self, pattern: &str) -> Result<usize, String> {
        check_limit(pattern.len(), MAX_PATTERN_BYTES, "bytes in a pattern")?;
        self.visit(pattern.len() * VALUES_PER_PATTERN_BYTE)
    }

    fn reference(&mut self, pointer: &str) -> Result<Extent, String> {
        // llguidance takes the segments as they are, while the readers of tool calls undo escapes such as `~1`.
        let pointer = if pointer == "/" { "" } else { pointer };
        let unescaped = self.root.pointer(pointer);
        let literal = pointer
            .split('/')
            .skip(1)
            .try_fold(self.root, |parent, segment| match parent {
                Json::Array(items) => items.get(segment.parse::<usize>().ok()?),
                _ => parent.get(segment),
            });
        let other = unescaped.filter(|&other| !literal.is_some_and(|literal| std::ptr::eq(literal, other)));
        let mut extent = Extent::default();
        for target in literal.into_iter().chain(other) {
            if self.path.iter().any(|&outer| std::ptr::eq(outer, target)) {
                extent.is_recursive = true;
            } else {
                extent.nest(self.schema(target)?);
            }
        }
        Ok(extent)
    }

    /// The keywords that describe the value itself and its parts.
    fn own_keywords(&mut self, keywords: &'a Map<String, Json>) -> Result<Extent, String> {
        let mut extent = Extent::default();
        let mut members = 0;
        for (keyword, value) in keywords {
            match (keyword.as_str(), value) {
                ("properties" | "patternProperties", Json::Object(properties)) => {
                    let are_patterns = keyword == "patternProperties";
                    if are_patterns {
                        check_limit(properties.len(), MAX_PATTERN_PROPERTIES, "patternProperties")?;
                    }
                    members += properties.len();
                    check_limit(members, MAX_PROPERTIES, "properties in one object")?;
                    for (name, schema) in properties {
                        extent.size += self.visit(name.len() / BYTES_PER_VALUE)?;
                        let inner = self.schema(schema)?;
                        extent.nest(inner);
                        if are_patterns {
                            extent.size += self.pattern(name)?;
                            extent.open_size += inner.size;
                        }
                    }
                }
                ("items" | "prefixItems" | "additionalItems" | "additionalProperties", _) => {
                    if let Json::Array(items) = value {
                        members += items.len();
                        check_limit(members, MAX_PROPERTIES, "listed items in one array")?;
                    }
                    for schema in listed(value) {
                        let inner = self.schema(schema)?;
                        extent.nest(inner);
                        if value.is_object() {
                            extent.open_size += inner.size;
                        }
                    }
                }
                ("pattern", Json::String(pattern)) => extent.size += self.pattern(pattern)?,
                ("$ref" | "$defs" | "definitions" | "allOf" | "anyOf" | "oneOf" | "enum" | "const", _) => {}
                // These compile to nothing, so they are not multiplied.
                ("title" | "description" | "default" | "examples", _) => _ = self.visit(plain_size(value))?,
                _ => extent.size += self.visit(plain_size(value))?,
            }
        }
        let count = |keyword: &str| keywords.get(keyword).map_or(0, |value| listed(value).len());
        check_limit(count("type"), MAX_TYPES, "types")?;
        check_limit(count("required"), MAX_PROPERTIES, "properties in one object")?;
        // The time to compile an object grows with the square of its properties.
        extent.size += 1 + members * members / 32;
        // With a bound on their number, the object is compiled once for each optional property.
        if keywords.contains_key("minProperties") || keywords.contains_key("maxProperties") {
            members += members * members.saturating_sub(count("required"));
        }
        extent.width = extent.width.max(members).max(usize::from(extent.open_size > 0));
        Ok(extent)
    }

    fn schema(&mut self, schema: &'a Json) -> Result<Extent, String> {
        let Json::Object(keywords) = schema else {
            return self.constant(schema);
        };
        self.visit(1)?;
        self.path.push(schema);
        check_limit(self.path.len(), MAX_DEPTH, "levels, counted through references")?;
        let mut extent = self.own_keywords(keywords)?;
        for (keyword, value) in keywords {
            let mut other = Extent::default();
            match keyword.as_str() {
                "$ref" => {
                    self.visit(plain_size(value))?;
                    if let Some(pointer) = value.as_str().and_then(|uri| uri.strip_prefix('#')) {
                        other = self.reference(pointer)?;
                    }
                }
                "const" => other = self.constant(value)?,
                "enum" => {
                    for option in listed(value) {
                        other.add_option(self.constant(option)?);
                    }
                }
                "anyOf" | "oneOf" => {
                    let mut recursive = 0;
                    for option in listed(value) {
                        let option = self.schema(option)?;
                        recursive += usize::from(option.is_recursive);
                        other.add_option(option);
                    }
                    check_limit(recursive, MAX_RECURSIVE_OPTIONS, "recursive options in one place")?;
                    // Each option gets the properties that stand beside them.
                    other.width += extent.width * listed(value).len().saturating_sub(1);
                }
                "allOf" => {
                    for part in listed(value) {
                        other = other.intersect(self.schema(part)?)?;
                    }
                }
                _ => continue,
            }
            extent = extent.intersect(other)?;
        }
        check_size(extent.size)?;
        check_limit(extent.width, MAX_WIDTH, "properties over all options of one value")?;
        self.path.pop();
        Ok(extent)
    }
}

/// Holds the schemas of one request to the limits.
#[derive(Default)]
pub(crate) struct SchemaLimits {
    /// The values in the schemas so far, written out.
    pub size: usize,
}

impl SchemaLimits {
    pub fn check(&mut self, schema: &Json) -> Result<(), String> {
        let mut walk = Walk {
            root: schema,
            path: Vec::new(),
            visited: self.size,
        };
        let extent = walk.schema(schema)?;
        self.size = walk.visited.max(self.size + extent.size);
        check_size(self.size)
    }
}
