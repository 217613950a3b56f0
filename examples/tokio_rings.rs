//! Tokio tasks write blocks to a file and read them back, through progress threads that each own a ring
//! with `SINGLE_ISSUER` and `DEFER_TASKRUN`.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::mem::{self, ManuallyDrop};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::{env, process, thread};

use io_uring::{IoUring, opcode, squeue, types};
use pincache::backend::io_uring::{RingBuffer, RingRequest, Rings};
use pincache::{Cache, Region};
use tokio::sync::oneshot;

const THREADS: usize = 2;
const TASKS: usize = 16;
const ROUNDS: usize = 16;
const BLOCK: usize = 128 << 10;

/// The `user_data` of the two polls. Those of the transfers follow.
const MAIL: u64 = 0;
const CHORES: u64 = 1;

#[derive(Clone, Copy)]
enum Direction {
    Read,
    Write,
}

/// It owns its buffer, so a cancelled task cannot free what the kernel is using.
struct Transfer {
    request: RingRequest,
    buffer: Vec<u8>,
    direction: Direction,
    offset: u64,
    reply: oneshot::Sender<io::Result<Vec<u8>>>,
}

/// The tasks' end of a progress thread, which ends when this is dropped.
struct Progress {
    rings: Rings,
    mail: mpsc::Sender<Transfer>,
    doorbell: UnixStream,
}

impl Progress {
    async fn transfer(
        &self,
        direction: Direction,
        buffer: Vec<u8>,
        offset: u64,
    ) -> io::Result<Vec<u8>> {
        // Neither this task's thread nor the ring's blocks for the pin, where the kernel allows.
        let request = self.rings.prepare(Region::of(&buffer)).await?;
        let (reply, result) = oneshot::channel();
        let transfer = Transfer { request, buffer, direction, offset, reply };
        self.mail.send(transfer).map_err(|_| io::Error::other("the progress thread has ended"))?;
        (&self.doorbell).write_all(&[0])?;
        result.await.map_err(io::Error::other)?
    }
}

fn tuned_ring() -> io::Result<IoUring> {
    IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(2 * TASKS as u32)
}

fn push(ring: &mut IoUring, operation: squeue::Entry, user_data: u64) -> io::Result<()> {
    // SAFETY: the kernel touches only pinned pages, whose `Transfer` is kept until it has completed.
    unsafe { ring.submission().push(&operation.user_data(user_data)) }.map_err(io::Error::other)
}

fn readable(descriptor: impl AsFd) -> squeue::Entry {
    opcode::PollAdd::new(types::Fd(descriptor.as_fd().as_raw_fd()), libc::POLLIN as u32).build()
}

fn operation(transfer: &mut Transfer, file: RawFd, fixed: &RingBuffer) -> squeue::Entry {
    let (file, data, len) = (types::Fd(file), transfer.buffer.as_mut_ptr(), BLOCK as u32);
    let (index, offset) = (fixed.index(), transfer.offset);
    match transfer.direction {
        Direction::Read => opcode::ReadFixed::new(file, data, len, index).offset(offset).build(),
        Direction::Write => opcode::WriteFixed::new(file, data, len, index).offset(offset).build(),
    }
}

fn make_progress(
    rings: &Rings,
    file: &File,
    mail: &mpsc::Receiver<Transfer>,
    mut doorbell: &UnixStream,
) -> io::Result<()> {
    let mut ring = tuned_ring()?;
    let buffers = rings.attach(ring.as_fd())?;
    push(&mut ring, readable(doorbell), MAIL)?;
    push(&mut ring, readable(&buffers), CHORES)?;

    // An error must not free the buffers that the kernel is still using.
    let mut in_flight = ManuallyDrop::new(HashMap::<u64, (RingBuffer, Transfer)>::new());
    let mut waiting = Vec::new();
    let (mut last_id, mut is_open) = (CHORES, true);
    while is_open || !waiting.is_empty() || !in_flight.is_empty() {
        match ring.submit_and_wait(1) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        for completion in ring.completion().collect::<Vec<_>>() {
            match completion.user_data() {
                MAIL => {
                    is_open = doorbell.read(&mut [0; TASKS])? > 0;
                    waiting.extend(mail.try_iter());
                    if is_open {
                        push(&mut ring, readable(doorbell), MAIL)?;
                    }
                }
                CHORES => {
                    buffers.maintain();
                    push(&mut ring, readable(&buffers), CHORES)?;
                }
                id => {
                    let Some((fixed, transfer)) = in_flight.remove(&id) else { continue };
                    drop(fixed);
                    let _ = transfer.reply.send(match completion.result() {
                        done if done == BLOCK as i32 => Ok(transfer.buffer),
                        errno @ ..0 => Err(io::Error::from_raw_os_error(-errno)),
                        _ => Err(io::Error::other("a short transfer")),
                    });
                }
            }
        }
        for mut transfer in mem::take(&mut waiting) {
            match buffers.poll(&mut transfer.request) {
                Poll::Pending => waiting.push(transfer),
                Poll::Ready(Err(error)) => _ = transfer.reply.send(Err(error)),
                Poll::Ready(Ok(fixed)) => {
                    last_id += 1;
                    push(&mut ring, operation(&mut transfer, file.as_raw_fd(), &fixed), last_id)?;
                    in_flight.insert(last_id, (fixed, transfer));
                }
            }
        }
    }
    drop(ManuallyDrop::into_inner(in_flight));
    Ok(())
}

/// Writes through one ring and reads through the next, with the same buffer.
async fn task(number: usize, threads: Arc<Vec<Progress>>) -> io::Result<()> {
    let (mut buffer, offset) = (vec![0; BLOCK], (number * BLOCK) as u64);
    for round in 0..ROUNDS {
        let pattern = (0..BLOCK).map(|at| (at % 251 + number + round) as u8);
        buffer.iter_mut().zip(pattern.clone()).for_each(|(byte, value)| *byte = value);
        buffer = threads[round % THREADS].transfer(Direction::Write, buffer, offset).await?;
        buffer.fill(0);
        buffer = threads[(round + 1) % THREADS].transfer(Direction::Read, buffer, offset).await?;
        if !buffer.iter().copied().eq(pattern) {
            return Err(io::Error::other("a block came back changed"));
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    if tuned_ring().is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL)) {
        println!("this kernel lacks IORING_SETUP_DEFER_TASKRUN, which came with Linux 6.1");
        return Ok(());
    }
    let path = env::temp_dir().join(format!("tokio_rings-{}", process::id()));
    let file = &File::create_new(&path)?;
    fs::remove_file(path)?;
    let rings = &Rings::new(Cache::builder().hard_max_bytes(6 << 20), 64)?;

    thread::scope(|scope| {
        let mut threads = Vec::new();
        for _ in 0..THREADS {
            let ((mail, inbox), (doorbell, bell)) = (mpsc::channel(), UnixStream::pair()?);
            threads.push(Progress { rings: rings.clone(), mail, doorbell });
            scope.spawn(move || {
                if let Err(error) = make_progress(rings, file, &inbox, &bell) {
                    eprintln!("a progress thread failed: {error}");
                    process::exit(1);
                }
            });
        }
        let threads = Arc::new(threads);
        tokio::runtime::Builder::new_current_thread().build()?.block_on(async move {
            let tasks: Vec<_> =
                (0..TASKS).map(|it| tokio::spawn(task(it, threads.clone()))).collect();
            for task in tasks {
                task.await??;
            }
            Ok::<(), io::Error>(())
        })
    })?;

    let how = if rings.pins_once() { "pinned once for all rings" } else { "pinned by each ring" };
    println!("{} blocks came back intact, {how}\n{}", TASKS * ROUNDS, rings.stats());
    Ok(())
}
