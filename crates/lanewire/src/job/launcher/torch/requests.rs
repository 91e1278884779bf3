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
    let Some(served) = execute(&mut rest, values, most_values) else { return Served::Incomplete };
    unread.drain(..unread.len() - rest.len());
    served
}

/// Takes one request off the front, and executes it. `None` if it is incomplete.
fn execute<'a>(rest: &mut &'a [u8], values: &mut Values, most_values: usize) -> Option<Served> {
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
        _ => Served::Refused,
    })
}
