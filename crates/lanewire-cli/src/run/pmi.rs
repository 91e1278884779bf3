//! The server side of PMI-1, the line protocol through which ranks exchange their addresses. It does no I/O.

use std::collections::HashMap;

pub struct Server {
    ranks: Vec<Rank>,
    /// The stored values, by `kvsname` and key.
    values: HashMap<(String, String), String>,
    /// The published ports, by service name. A rank that times out uses these to tell which ranks are
    /// missing.
    names: HashMap<String, String>,
    waiting: usize,
    /// The first rank that exited. No barrier can complete after that.
    first_exited: Option<usize>,
    /// Lines to send, each with its rank.
    pub answers: Vec<(usize, String)>,
}

#[derive(Clone, Default)]
struct Rank {
    /// How many times the rank has sent `init`. A script may run several programs in turn, and each gets its
    /// own key-value space.
    generation: usize,
    is_waiting: bool,
}

fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

fn key(line: &str) -> Option<(String, String)> {
    Some((field(line, "kvsname")?.into(), field(line, "key")?.into()))
}

impl Server {
    pub fn new(size: usize) -> Self {
        let ranks = vec![Rank::default(); size];
        Self {
            ranks,
            values: HashMap::new(),
            names: HashMap::new(),
            waiting: 0,
            first_exited: None,
            answers: Vec::new(),
        }
    }

    pub fn handle(&mut self, rank: usize, line: &str) {
        let answer = match field(line, "cmd").unwrap_or_default() {
            "init" if field(line, "pmi_version") == Some("1") => {
                self.ranks[rank].generation += 1;
                "cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1".into()
            }
            "init" => "cmd=response_to_init rc=1 msg=only_version_1_of_PMI_is_served".into(),
            "get_my_kvsname" => format!("cmd=my_kvsname rc=0 kvsname=job-{}", self.ranks[rank].generation),
            "put" => match key(line).zip(field(line, "value")) {
                Some((key, value)) => {
                    self.values.insert(key, value.into());
                    "cmd=put_result rc=0".into()
                }
                None => "cmd=put_result rc=1 msg=a_put_needs_a_kvsname_a_key_and_a_value".into(),
            },
            "get" => match key(line).and_then(|key| self.values.get(&key)) {
                Some(value) => format!("cmd=get_result rc=0 value={value}"),
                None => "cmd=get_result rc=1 msg=no_rank_has_put_this_key".into(),
            },
            "publish_name" => match field(line, "service").zip(field(line, "port")) {
                Some((service, port)) => {
                    self.names.insert(service.into(), port.into());
                    "cmd=publish_result rc=0".into()
                }
                None => "cmd=publish_result rc=1 msg=a_name_needs_a_service_and_a_port".into(),
            },
            "lookup_name" => match field(line, "service").and_then(|service| self.names.get(service)) {
                Some(port) => format!("cmd=lookup_result rc=0 port={port}"),
                None => "cmd=lookup_result rc=1 msg=no_rank_has_published_this_name".into(),
            },
            "barrier_in" => {
                self.waiting += usize::from(!std::mem::replace(&mut self.ranks[rank].is_waiting, true));
                return self.complete_barrier();
            }
            "finalize" => "cmd=finalize_ack rc=0".into(),
            _ => "cmd=error rc=1 msg=unknown_command".into(),
        };
        self.answers.push((rank, answer));
    }

    pub fn rank_exited(&mut self, rank: usize) {
        self.first_exited.get_or_insert(rank);
        self.complete_barrier();
    }

    fn complete_barrier(&mut self) {
        let answer = match self.first_exited {
            Some(rank) => format!("cmd=barrier_out rc=1 msg=rank_{rank}_exited_without_joining"),
            None if self.waiting == self.ranks.len() => "cmd=barrier_out rc=0".into(),
            None => return,
        };
        self.waiting = 0;
        for (number, rank) in self.ranks.iter_mut().enumerate() {
            if std::mem::take(&mut rank.is_waiting) {
                self.answers.push((number, answer.clone()));
            }
        }
    }
}
