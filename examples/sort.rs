//! A distributed sample sort of a file's lines. Its output is that of `LC_ALL=C sort`.
//!
//! `lanewire run -n 4 target/release/examples/sort IN OUT`
//!
//! Each rank reads and sorts its share of IN. From samples of all shares the ranks choose the same splitters,
//! send each line to the rank whose range holds it, and write their ranges side by side into OUT.

use std::{
    env,
    error::Error,
    fs::{self, File},
    io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use lanewire::{Filter, Job, Payload};

const SAMPLES_PER_RANK: usize = 256;
/// Samples are cut to this length, since a line's prefix is good enough as a splitter.
const MAX_SAMPLE_LEN: usize = 256;

fn main() -> ExitCode {
    let outcome = match &env::args_os().skip(1).map(PathBuf::from).collect::<Vec<_>>()[..] {
        [input, output] => sort(input, output),
        _ => Err("usage: lanewire run -n RANKS sort IN OUT".into()),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // A single write keeps the ranks' messages from interleaving.
    let message = format!("sort: {error}\n");
    eprint!("{message}");
    ExitCode::FAILURE
}

fn sort(input: &Path, output: &Path) -> Result<(), Box<dyn Error>> {
    let mut job = Job::from_env()?;
    let (rank, size) = (job.rank(), job.size());

    let share = read_share(input, rank as u64, size as u64)
        .map_err(|cause| format!("cannot read {}: {cause}", input.display()))?;
    let mut lines: Vec<_> = lines_of(&share).collect();
    lines.sort_unstable();
    let splitters = choose_splitters(&mut job, &lines)?;
    let parts = split(&lines, &splitters);
    drop(lines);
    drop(share);

    // Once this exchange has ended every rank has read its share, so OUT may be the same file as IN.
    let parts = exchange(&mut job, parts)?;
    let mut lines: Vec<_> = parts.iter().flat_map(|part| lines_of(part)).collect();
    // The stable sort finds the sorted runs, and only merges them.
    lines.sort();

    let len: u64 = parts.iter().map(|part| part.len() as u64).sum();
    let lens = exchange(&mut job, vec![len.to_le_bytes().to_vec(); size])?;
    let lens = lens.iter().map(|len| len[..].try_into().map(u64::from_le_bytes));
    let lens = lens.collect::<Result<Vec<_>, _>>()?;
    write_range(output, lens[..rank].iter().sum(), lens.iter().sum(), &lines)
        .map_err(|cause| format!("cannot write {}: {cause}", output.display()))?;
    Ok(job.close()?)
}

/// The lines that start within this rank's part of the file.
fn read_share(path: &Path, rank: u64, size: u64) -> io::Result<Vec<u8>> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let start = metadata.len() * rank / size;
    let end = if rank + 1 == size { u64::MAX } else { metadata.len() * (rank + 1) / size };
    let mut file = BufReader::new(File::open(path)?);
    let mut first = start;
    if start > 0 {
        file.seek(SeekFrom::Start(start - 1))?;
        first += file.by_ref().take(end - (start - 1)).skip_until(b'\n')? as u64;
        first -= 1;
    }
    let mut share = Vec::new();
    file.by_ref().take(end.saturating_sub(first)).read_to_end(&mut share)?;
    if share.last().is_some_and(|&byte| byte != b'\n') {
        file.read_until(b'\n', &mut share)?;
    }
    Ok(share)
}

/// The lines without their newlines. The last line may lack one.
fn lines_of(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n').map(|line| line.strip_suffix(b"\n").unwrap_or(line))
}

fn text_of<'a>(lines: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut text = Vec::new();
    for line in lines {
        text.extend_from_slice(line);
        text.push(b'\n');
    }
    text
}

/// The lowest line of each rank but the first. Every rank sees the same samples, and so chooses alike.
fn choose_splitters(job: &mut Job, sorted: &[&[u8]]) -> lanewire::Result<Vec<Vec<u8>>> {
    let own = sorted.iter().step_by(sorted.len().div_ceil(SAMPLES_PER_RANK).max(1));
    let (own, size) = (text_of(own.map(|line| &line[..line.len().min(MAX_SAMPLE_LEN)])), job.size());
    let texts = exchange(job, vec![own; size])?;
    let mut samples: Vec<_> = texts.iter().flat_map(|text| lines_of(text)).collect();
    samples.sort_unstable();
    let splitter =
        |rank: usize| samples.get(samples.len() * rank / size).map_or(Vec::new(), |line| line.to_vec());
    Ok((1..size).map(splitter).collect())
}

/// The text for each rank.
fn split(sorted: &[&[u8]], splitters: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let mut bounds = vec![0];
    bounds.extend(splitters.iter().map(|splitter| sorted.partition_point(|&line| line < &splitter[..])));
    bounds.push(sorted.len());
    bounds.windows(2).map(|range| text_of(sorted[range[0]..range[1]].iter().copied())).collect()
}

/// Sends each rank its part, and gives the part that each rank sent to this one.
fn exchange(job: &mut Job, parts: Vec<Vec<u8>>) -> lanewire::Result<Vec<Payload>> {
    let peers = job.peers()?;
    let receives: Vec<_> =
        peers.iter().map(|&peer| job.start_recv_payload(Filter::tag(0).source(peer))).collect();
    let sends: Vec<_> = peers.iter().zip(parts).map(|(&peer, part)| job.start_send(peer, 0, part)).collect();
    for send in sends {
        job.wait(send)?;
    }
    receives.into_iter().map(|receive| Ok(job.wait(receive)?.1)).collect()
}

fn write_range(path: &Path, offset: u64, total: u64, lines: &[&[u8]]) -> io::Result<()> {
    let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
    // All ranks set the same length, so their order does not matter. A device such as /dev/null has none.
    if file.metadata()?.is_file() {
        file.set_len(total)?;
    }
    file.seek(SeekFrom::Start(offset))?;
    let mut file = BufWriter::with_capacity(1 << 20, file);
    for line in lines {
        file.write_all(line)?;
        file.write_all(b"\n")?;
    }
    file.flush()
}
