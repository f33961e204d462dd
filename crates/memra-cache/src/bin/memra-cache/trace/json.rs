//! JSON values read in place, so that a long list costs no memory and a wide number no digits.

use std::borrow::Cow;
use std::fmt;

use anyhow::{Result, anyhow, ensure};
use serde::de::{Deserializer as _, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Value};

/// The text of one valid JSON value.
#[derive(Clone, Copy)]
pub(super) struct Json<'a>(&'a str);

/// The values of `keys` in the object on this line. A `null` counts as absent.
pub(super) fn fields<'a, const N: usize>(
    line: &'a str,
    keys: [&'static str; N],
) -> Result<[Option<Json<'a>>; N]> {
    let not_json = |error: serde_json::Error| {
        let cause = error.to_string().replace(" at line 1 column", " at column");
        anyhow!("it is not JSON, one object to a line: {cause}")
    };
    let is_object = line.trim_start().starts_with('{');
    if !is_object {
        serde_json::from_str::<IgnoredAny>(line).map_err(not_json)?;
    }
    ensure!(is_object, "it is not a JSON object; a trace has one to a line");
    let mut parser = Deserializer::from_str(line);
    let values = parser.deserialize_map(Fields(keys)).map_err(not_json)?;
    parser.end().map_err(not_json)?;
    Ok(values)
}

impl<'a> Json<'a> {
    pub(super) fn is_list(self) -> bool {
        self.0.starts_with('[')
    }

    pub(super) fn is_empty_list(self) -> bool {
        self.0.strip_prefix('[').is_some_and(|items| items.trim_start() == "]")
    }

    pub(super) fn is_number_or_string(self) -> bool {
        self.0.starts_with(|first| matches!(first, '"' | '-' | '0'..='9'))
    }

    pub(super) fn list_len(self) -> Result<usize> {
        // The items have no size, so this allocates nothing.
        Ok(serde_json::from_str::<Vec<IgnoredAny>>(self.0)?.len())
    }

    /// Converts each item of a list, stopping at the first error.
    pub(super) fn map_list(self, convert: impl FnMut(Self) -> Result<u32>) -> Result<Vec<u32>> {
        let mut items = Items { convert, converted: Vec::new(), error: None };
        let parsed = Deserializer::from_str(self.0).deserialize_seq(&mut items);
        if let Some(error) = items.error {
            return Err(error);
        }
        parsed?;
        items.converted.shrink_to_fit();
        Ok(items.converted)
    }

    pub(super) fn whole_number(self) -> Option<u64> {
        if !self.is_number_or_string() {
            return None;
        }
        self.0.parse().ok().or_else(|| whole_number(&serde_json::from_str(self.0).ok()?))
    }

    /// A name that is the same for `7`, `7.0` and `"7"`, and keeps every digit of a wide number.
    pub(super) fn text(self) -> Cow<'a, str> {
        if self.0.starts_with('"') {
            return serde_json::from_str(self.0).map_or(self.0.into(), Cow::Owned);
        }
        match self.0.split_once('.') {
            Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => whole.into(),
            _ if !self.0.contains(['e', 'E']) => self.0.into(),
            _ => self.whole_number().map_or(self.0.into(), |number| number.to_string().into()),
        }
    }
}

/// Shows the start of the value, for an error message.
impl fmt::Display for Json<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.40}", self.0)
    }
}

/// Takes `7`, `7.0` and `"7"`.
fn whole_number(value: &Value) -> Option<u64> {
    let exact = |number: &f64| number.fract() == 0.0 && (0.0..(1u64 << 53) as f64).contains(number);
    let real = || value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
    value
        .as_u64()
        .or_else(|| value.as_str()?.trim().parse().ok())
        .or_else(|| real().filter(exact).map(|number| number as u64))
}

struct Fields<const N: usize>([&'static str; N]);

impl<'a, const N: usize> Visitor<'a> for Fields<N> {
    type Value = [Option<Json<'a>>; N];

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut values = [None; N];
        while let Some((key, value)) = map.next_entry::<String, Option<&RawValue>>()? {
            if let Some(index) = self.0.iter().position(|&wanted| wanted == key) {
                values[index] = value.map(|value| Json(value.get()));
            }
        }
        Ok(values)
    }
}

struct Items<F> {
    convert: F,
    converted: Vec<u32>,
    error: Option<anyhow::Error>,
}

impl<'a, F: FnMut(Json<'a>) -> Result<u32>> Visitor<'a> for &mut Items<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<(), A::Error> {
        while let Some(item) = list.next_element::<&RawValue>()? {
            match (self.convert)(Json(item.get())) {
                Ok(id) => self.converted.push(id),
                Err(error) => {
                    self.error = Some(error);
                    break;
                }
            }
        }
        Ok(())
    }
}
