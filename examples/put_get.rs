//! One-sided put and get over a transport with no hardware: here, a channel between two threads.
//!
//! Run with `cargo run --example put_get --features key-table`.

use std::error::Error;
use std::sync::mpsc::{self, Sender};
use std::thread;

use pincache::backend::key_table::{Addressing, KeyTable, Operation, Refusal};
use pincache::{Access, Cache, Mode, Region};

enum Message {
    Put { key: u64, address: u64, payload: Vec<u8> },
    Get { key: u64, address: u64, len: u64 },
}

type Reply = Result<Vec<u8>, Refusal>;

/// The target's progress engine. It trusts nothing in a message.
fn serve(table: &KeyTable, message: Message) -> Reply {
    match message {
        Message::Put { key, address, payload } => {
            let grant = table.grant(key, address, payload.len() as u64, Operation::Write)?;
            // SAFETY: the owner leaves the window alone until its key is revoked.
            unsafe { grant.write(&payload) }?;
            Ok(Vec::new())
        }
        Message::Get { key, address, len } => {
            // Checked before `len` sizes an allocation.
            let grant = table.grant(key, address, len, Operation::Read)?;
            let mut reply = vec![0; len as usize];
            // SAFETY: as above.
            unsafe { grant.read(&mut reply) }?;
            Ok(reply)
        }
    }
}

/// A key covers whole pages, so the window should share its pages with nothing else.
#[repr(align(65536))]
struct Window([u8; 65536]);

fn main() -> Result<(), Box<dyn Error>> {
    let table = KeyTable::new(Addressing::Offset);
    let cache = Cache::builder().build(table.clone())?;

    let (network, inbox) = mpsc::channel::<(Message, Sender<Reply>)>();
    thread::spawn(move || {
        inbox.iter().try_for_each(|(message, reply_to)| reply_to.send(serve(&table, message)))
    });
    let send = |message| -> Result<Reply, Box<dyn Error>> {
        let (reply_to, reply) = mpsc::channel();
        network.send((message, reply_to))?;
        Ok(reply.recv()?)
    };

    // The target opens a window, and tells the peer its key and address.
    let mut window = Box::new(Window([0; 65536]));
    let region = Region::new(window.0.as_mut_ptr().expose_provenance(), window.0.len());
    let rights = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
    // SAFETY: the window is not touched again until the key has been revoked.
    let registration = unsafe { cache.register_raw(region, rights, Mode::Cached) }?;
    let key = registration.handle().value();
    let address =
        registration.handle().remote_address(region.addr()).expect("the key covers the window");

    // The peer.
    send(Message::Put { key, address, payload: b"hello, world".into() })??;
    let got = send(Message::Get { key, address: address + 7, len: 5 })??;
    println!("get:               {}", String::from_utf8(got)?);
    println!("get past the end:  {:?}", send(Message::Get { key, address, len: u64::MAX })?);

    // The target takes the window back.
    registration.revoke().wait()?;
    println!("get after revoke:  {:?}", send(Message::Get { key, address, len: 5 })?);
    println!("the window holds:  {}", String::from_utf8_lossy(&window.0[..12]));
    Ok(cache.close()?)
}
