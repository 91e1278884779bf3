//! Parses and executes the requests to rank 0's store. It does no I/O.

use std::{collections::HashMap, rc::Rc};

use super::store::{CHECK, GET, MAGIC, NOT_READY, READY, SET, VALIDATE, with_length};

/// Values are stored in their wire form, with their length first.
pub type Values = HashMap<Vec<u8>, Rc<[u8]>>;

pub enum Served {
    /// The request was executed. This holds its answer, if it has one.
    Done(Option<Rc<[u8]>>),
    Incomplete,
    /// No rank would send this request, so the client is disconnected.
    Refused,
}

/// Executes the first request in `unread`, and removes it.
pub fn serve(unread: &mut Vec<u8>, values: &mut Values, most_values: usize) -> Served {
    let mut rest = &unread[..];
    let answer = match parse(&mut rest) {
        None => return Served::Incomplete,
        Some(Request::Validate) => None,
        Some(Request::Set(key, value)) if values.len() < most_values => {
            values.insert(key.into(), with_length(value).into());
            None
        }
        Some(Request::Get(key)) if values.contains_key(key) => values.get(key).cloned(),
        Some(Request::Check(key)) => Some([if values.contains_key(key) { READY } else { NOT_READY }].into()),
        Some(Request::Set(..) | Request::Get(_) | Request::Unknown) => return Served::Refused,
    };
    let used = unread.len() - rest.len();
    unread.drain(..used);
    Served::Done(answer)
}

enum Request<'a> {
    Validate,
    Set(&'a [u8], &'a [u8]),
    Get(&'a [u8]),
    Check(&'a [u8]),
    Unknown,
}

/// Takes one request off the front. `None` if it is incomplete.
fn parse<'a>(rest: &mut &'a [u8]) -> Option<Request<'a>> {
    let number =
        |rest: &mut &[u8]| Some(u64::from_ne_bytes(rest.split_off(..size_of::<u64>())?.try_into().ok()?));
    let argument = |rest: &mut &'a [u8]| {
        let len = usize::try_from(number(rest)?).ok()?;
        rest.split_off(..len)
    };
    Some(match *rest.split_off_first()? {
        VALIDATE if rest.split_off(..MAGIC.len())? == MAGIC => Request::Validate,
        SET => Request::Set(argument(rest)?, argument(rest)?),
        GET => Request::Get(argument(rest)?),
        CHECK if number(rest)? == 1 => Request::Check(argument(rest)?),
        _ => Request::Unknown,
    })
}
