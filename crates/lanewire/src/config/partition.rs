//! The text form of a partition key.

use super::values::Value;
use crate::wire::Partition;

impl Value for Partition {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_lowercase();
        let (number, membership) = text.split_once([':', '=']).unwrap_or((&text, "full"));
        let membership = match membership.trim() {
            "full" => Self::FULL,
            "limited" => 0,
            other => return Err(format!("the membership is `full` or `limited`, not {other:?}")),
        };
        let number = number.trim();
        let number =
            number.strip_prefix("0x").map_or_else(|| number.parse(), |hex| u16::from_str_radix(hex, 16));
        match Self(number.map_err(|_| "write a 16-bit key, such as 0x8010 or 0x10:limited")?).key() {
            0 => Err("0 is no key; the default partition is 0x7fff".into()),
            key => Ok(Self(key | membership)),
        }
    }

    fn show(&self) -> String {
        self.to_string()
    }
}
