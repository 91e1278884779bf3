//! Parses and executes the requests to rank 0's store. It does no I/O.

use std::{collections::HashMap, rc::Rc};

use super::store::{
    APPEND, CANCEL_WAIT, CHECK, GET, MAGIC, NOT_READY, READY, SET, STOP_WAITING, VALIDATE, WAIT,
    WAIT_CANCELED, with_length,
};

/// Values are stored in their wire form, with their length first.
pub type Values = HashMap<Vec<u8>, Rc<[u8]>>;

pub enum Served {
    /// The request was executed. This holds its answer, if it has one.
    Done(Option<Rc<[u8]>>),
    /// More of the request must come, or it waits for a key.
    Incomplete,
    /// No rank would send this request, so the client is disconnected.
    Refused,
}

/// Executes the first request in `unread`, and removes it. Clients may append only to the key `roll`.
pub fn serve(unread: &mut Vec<u8>, values: &mut Values, most_values: usize, roll: &str) -> Served {
    let mut rest = &unread[..];
    let Some(served) = execute(&mut rest, values, most_values, roll) else { return Served::Incomplete };
    unread.drain(..unread.len() - rest.len());
    served
}

/// Takes one request off the front, and executes it. `None` if it is incomplete.
fn execute<'a>(rest: &mut &'a [u8], values: &mut Values, most_values: usize, roll: &str) -> Option<Served> {
    let number =
        |rest: &mut &[u8]| Some(u64::from_ne_bytes(rest.split_off(..size_of::<u64>())?.try_into().ok()?));
    let argument = |rest: &mut &'a [u8]| number(rest).and_then(|len| rest.split_off(..len as usize));
    Some(match *rest.split_off_first()? {
        VALIDATE if rest.split_off(..MAGIC.len())? == MAGIC => Served::Done(None),
        SET if values.len() < most_values => {
            values.insert(argument(rest)?.into(), with_length(argument(rest)?).into());
            Served::Done(None)
        }
        GET => values.get(argument(rest)?).map_or(Served::Refused, |value| Served::Done(Some(value.clone()))),
        CHECK if number(rest)? == 1 => {
            Served::Done(Some([if values.contains_key(argument(rest)?) { READY } else { NOT_READY }].into()))
        }
        WAIT if number(rest)? == 1 => {
            if values.contains_key(argument(rest)?) {
                Served::Done(Some([STOP_WAITING].into()))
            } else if *rest.first()? == CANCEL_WAIT {
                Served::Done(None)
            } else {
                Served::Refused
            }
        }
        CANCEL_WAIT => Served::Done(Some([WAIT_CANCELED].into())),
        APPEND => {
            let (key, bytes) = (argument(rest)?, argument(rest)?);
            let longest = most_values * size_of::<u32>();
            match values
                .get_mut(key)
                .filter(|old| key == roll.as_bytes() && old.len() + bytes.len() <= longest)
            {
                Some(old) => *old = with_length(&[&old[size_of::<u64>()..], bytes].concat()).into(),
                None => return Some(Served::Refused),
            }
            Served::Done(None)
        }
        _ => Served::Refused,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The answers to all requests that can be executed now. `None` if one is refused.
    fn answers(unread: &mut Vec<u8>, values: &mut Values) -> Option<Vec<u8>> {
        let mut all = Vec::new();
        loop {
            match serve(unread, values, 4, "roll") {
                Served::Done(answer) => all.extend(answer.iter().flat_map(|answer| answer.iter())),
                Served::Incomplete => return Some(all),
                Served::Refused => return None,
            }
        }
    }

    #[test]
    fn a_wait_ends_with_its_key_or_its_cancellation() {
        let (wait, values) =
            ([&[WAIT][..], &1u64.to_ne_bytes(), &with_length(b"key")].concat(), &mut Values::new());
        let (waiting, cancelled) = (&mut wait.clone(), [&wait[..], &[CANCEL_WAIT]].concat());
        assert_eq!(answers(waiting, values), Some(vec![]));
        assert_eq!(answers(&mut cancelled.clone(), values), Some(vec![WAIT_CANCELED]));
        assert_eq!(answers(&mut wait.repeat(2), values), None);
        values.insert(b"key".into(), with_length(b"").into());
        assert_eq!(answers(waiting, values), Some(vec![STOP_WAITING]));
        assert_eq!(answers(&mut cancelled.clone(), values), Some(vec![STOP_WAITING, WAIT_CANCELED]));
    }

    #[test]
    fn only_the_roll_grows_and_only_so_far() {
        let values = &mut Values::from([b"roll", b"else"].map(|key| (key.into(), with_length(b"").into())));
        let append = |key| [&[APPEND][..], &with_length(key), &with_length(b"rank")].concat();
        assert_eq!(answers(&mut append(b"else"), values), None);
        assert_eq!(answers(&mut append(b"roll").repeat(3), values), None);
        assert_eq!(*values[&b"roll"[..]], with_length(b"rankrank"));
    }
}
