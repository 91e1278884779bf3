//! Settings of the form `all`, `a,b` or `^a,b`.

use super::values::Value;
use crate::redaction::redact;

/// A list of lower-case names: either an allow list or, with `excludes`, a deny list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    pub names: Vec<String>,
    pub excludes: bool,
}

impl Selection {
    pub fn is_all(&self) -> bool {
        self.excludes && self.names.is_empty()
    }

    pub fn allows(&self, is_named_by: impl Fn(&str) -> bool) -> bool {
        self.names.iter().any(|name| is_named_by(name)) != self.excludes
    }
}

impl Value for Selection {
    fn parse(text: &str) -> Result<Self, String> {
        // Reject a credential now. Once it is in lower case, `redact` could not recognise it in a later
        // error.
        if redact(text) != text {
            return Err("it holds a credential".into());
        }
        let excludes = text.starts_with('^');
        if !excludes && text.contains('^') {
            return Err("`^` negates the whole list, so it must come first".into());
        }
        let parts = text.split(|letter: char| letter.is_whitespace() || ",;^\"'\u{feff}".contains(letter));
        let names: Vec<_> = parts.filter(|name| !name.is_empty()).map(str::to_lowercase).collect();
        match (names.iter().any(|name| name == "all"), excludes) {
            _ if names.is_empty() => Err("the list is empty; write `all`, a list, or `^list`".into()),
            (true, true) => Err("`^all` leaves nothing to use".into()),
            (true, false) if names.len() > 1 => {
                Err("`all` must stand alone; write `^list` to leave some out".into())
            }
            (true, false) => Ok(Self { names: Vec::new(), excludes: true }),
            (false, _) => Ok(Self { names, excludes }),
        }
    }

    fn show(&self) -> String {
        if self.is_all() {
            "all".into()
        } else {
            format!("{}{}", if self.excludes { "^" } else { "" }, self.names.join(","))
        }
    }
}

impl std::fmt::Display for Selection {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.show())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_is_no_part_of_a_name() {
        assert_eq!(Selection::parse("eth0,\u{feff}eth1").unwrap().show(), "eth0,eth1");
    }
}
