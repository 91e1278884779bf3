//! Moves one request's pages of a model's key-value cache from one server to another, with one put.
//!
//! `lanewire run -n 2 target/release/examples/kv_pages`

use lanewire::{Filter, Job, Key, Part, Region, Remote, Result, Rights};

const LAYERS: usize = 8;
/// The bytes of a page, and how many pages each layer has room for.
const PAGE: usize = 16 << 10;
const SLOTS: usize = 256;
/// How many pages the request has in each layer.
const PAGES: usize = 100;

const KEYS: u64 = 1;
const FREE_SLOTS: u64 = 2;
const ARRIVED: u64 = 3;

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let mut job = Job::from_env()?;
    if job.size() != 2 {
        return Err(format!("this example needs 2 ranks, not {}: use `lanewire run -n 2`", job.size()).into());
    }
    let cache = (0..LAYERS).map(|_| job.context().allocate(SLOTS * PAGE)).collect::<Result<Vec<_>>>()?;
    // Each server has the request's pages wherever it found room.
    let slots: Vec<_> = (0..PAGES).map(|page| page * [37, 91][job.rank()] % SLOTS).collect();
    if job.rank() == 0 {
        send_pages(&mut job, &cache, &slots)?;
    } else {
        receive_pages(&mut job, &cache, &slots)?;
    }
    Ok(job.close()?)
}

/// The request's `(layer, offset, length)` pages. A layer is a region here, and a key at the peer.
fn table<T>(layers: impl IntoIterator<Item = T>, slots: &[usize]) -> impl Iterator<Item = (T, usize, usize)>
where
    T: Copy,
{
    layers.into_iter().flat_map(move |layer| slots.iter().map(move |slot| (layer, slot * PAGE, PAGE)))
}

/// Test data in place of what the model computed.
fn contents(page: usize) -> Vec<usize> {
    (page * PAGE..(page + 1) * PAGE).step_by(size_of::<usize>()).collect()
}

fn send_pages(job: &mut Job, cache: &[Region], slots: &[usize]) -> Result<()> {
    for (page, (layer, offset, _)) in table(cache, slots).enumerate() {
        layer.write(offset, &contents(page))?;
    }
    let (peer, mut keys, mut free_slots) = (job.peer(1)?, [Key::default(); LAYERS], [0usize; PAGES]);
    job.recv(Filter::tag(KEYS).source(peer), &mut keys)?;
    job.recv(Filter::tag(FREE_SLOTS).source(peer), &mut free_slots)?;

    let remote = Remote::pages(peer, table(keys, &free_slots))?.notice(ARRIVED);
    let put = job.start_put_from(&remote, Part::pages(table(cache, slots))?);
    // A server would go on with other requests here.
    job.wait(put)?;
    Ok(())
}

fn receive_pages(job: &mut Job, cache: &[Region], slots: &[usize]) -> Result<()> {
    let keys = cache.iter().map(|layer| layer.key(.., Rights::WRITE)).collect::<Result<Vec<_>>>()?;
    let peer = job.peer(0)?;
    job.send(peer, KEYS, &keys)?;
    job.send(peer, FREE_SLOTS, slots)?;
    job.recv(Filter::tag(ARRIVED).source(peer), &mut [0u8; 0])?;
    cache.iter().zip(keys).try_for_each(|(layer, key)| layer.revoke(key))?;

    let mut received = contents(0);
    for (page, (layer, offset, _)) in table(cache, slots).enumerate() {
        layer.read(offset, &mut received)?;
        assert!(received == contents(page), "page {page} differs");
    }
    println!("moved {} pages of {} KiB in {LAYERS} layers", LAYERS * PAGES, PAGE >> 10);
    Ok(())
}
