use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::thread;

use nix::pty::openpty;
use nix::sys::stat::Mode;
use nix::sys::statfs::{EXT4_SUPER_MAGIC, FsType, TMPFS_MAGIC, statfs};
use serde_json::Value;
use tempfile::{NamedTempFile, tempdir};

use crate::program::Facility::{IoUring, Userfaultfd};
use crate::program::{assert_mentions, pincache, skipped_without};

const MIB: u64 = 1 << 20;
const WAYS: [&str; 4] = ["cached", "uncached", "plain", "bounce"];

fn file_of(bytes: &[u8]) -> NamedTempFile {
    file_in(&std::env::temp_dir(), bytes)
}

fn file_in(directory: &Path, bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new_in(directory).unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

/// A directory on this kind of file system, or `None` and a word that the test is skipped.
fn directory_on(kind: FsType) -> Option<&'static Path> {
    let usual = [env!("CARGO_TARGET_TMPDIR"), "/var/tmp", "/dev/shm"].map(Path::new);
    let found =
        usual.into_iter().find(|&path| statfs(path).is_ok_and(|it| it.filesystem_type() == kind));
    if found.is_none() {
        // Written directly, since the harness hides what a passing test prints.
        let _ = writeln!(io::stderr(), "skipped a test of O_DIRECT: no directory on {kind:x?}");
    }
    found
}

fn count(report: &Value, run: &str, field: &str) -> u64 {
    report[run][field].as_u64().unwrap()
}

/// Every byte was right, in a run that really cached and really freed.
#[track_caller]
fn assert_sound(report: &Value) {
    assert_eq!(report["wrong_bytes"], 0);
    assert!(count(report, "cached", "hits") > 0, "{report:#}");
    assert!(count(report, "cached", "invalidations") > 0, "{report:#}");
    assert_eq!(count(report, "uncached", "hits"), 0);
    for run in WAYS {
        assert!(count(report, run, "bytes") >= report["source_bytes"].as_u64().unwrap());
    }
}

#[test]
fn with_no_options_it_works_for_an_ordinary_user() {
    if skipped_without(&[IoUring]) {
        return;
    }
    let report = pincache("transfer").ordinary_user(8 * MIB).report(0);
    assert_sound(&report);
    assert_eq!(report["backend"], "io_uring");
    assert_eq!(report["can_show_staleness"], true);
    assert!(report["cached"]["hit_rate"].as_f64().unwrap() > 0.8, "{report:#}");
    assert!((1..=8 * MIB).contains(&count(&report, "cached", "peak_pinned_bytes")));
    assert_eq!(report["rings"], 4);
}

#[test]
fn the_ratios_follow_from_the_columns() {
    let report = pincache("transfer -d 50ms").report(0);
    let figure = |way: &str, field: &str| report[way][field].as_f64().unwrap();
    let assert_ratio = |reported: &Value, way, field| {
        let expected = figure("cached", field) / figure(way, field);
        assert!((reported.as_f64().unwrap() / expected - 1.0).abs() < 1e-9, "{report:#}");
    };
    assert_ratio(&report["speedup"], "uncached", "bytes_per_second");
    for way in &WAYS[1..] {
        assert_ratio(&report["cpu_ratios"][way]["ratio"], way, "cpu_nanoseconds_per_byte");
    }
    for way in WAYS {
        assert!(figure(way, "seconds") >= 0.05, "{way} did not get its time");
        assert_eq!(count(&report, way, "peak_pinned_bytes") == 0, way == "plain");
        assert_eq!(report[way].get("hits").is_some(), way.ends_with("cached"));
    }
}

#[test]
fn threads_share_rings_where_the_memlock_limit_has_no_room_for_one_each() {
    if skipped_without(&[IoUring]) {
        return;
    }
    for (threads, memlock) in [(4, 64 * 1024), (1024, 8 * MIB)] {
        let file = file_of(&[7; 100_000]);
        fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
        let line = format!("transfer -d 0 --buffered --backend io_uring --threads {threads}");
        let report = pincache(&line).arg(file.path()).ordinary_user(memlock).report(0);
        assert_eq!(report["wrong_bytes"], 0);
        assert!((1..threads).contains(&report["rings"].as_u64().unwrap()), "{report:#}");
    }
}

#[test]
fn o_direct_is_used_on_a_disk_up_to_the_last_byte_unless_it_is_declined() {
    let Some(disk) = directory_on(EXT4_SUPER_MAGIC) else { return };
    for (len, backend) in [(1, "auto"), (4096, "auto"), (70_001, "auto"), (70_001, "mlock")] {
        let file = file_in(disk, &(0..len).map(|index| (index % 251) as u8).collect::<Vec<_>>());
        let report = pincache("transfer -d 0 --backend").arg(backend).arg(file.path()).report(0);
        assert_sound(&report);
        assert_eq!(report["direct_io"], true, "{report:#}");
    }
    let generated = |line| pincache(line).env("TMPDIR", disk.to_str().unwrap()).report(0);
    assert_eq!(generated("transfer -d 0")["direct_io"], true);
    assert_eq!(generated("transfer -d 0 --buffered")["direct_io"], false);
}

#[test]
fn without_a_disk_it_uses_the_page_cache_and_says_why() {
    let Some(memory) = directory_on(TMPFS_MAGIC) else { return };
    let file = file_in(memory, &[7; 70_001]);
    let assert_falls_back = |report: Value, words: &[&str]| {
        assert_sound(&report);
        assert_eq!(report["direct_io"], false);
        assert_mentions(&report["notes"], words);
    };
    assert_falls_back(pincache("transfer -d 0").arg(file.path()).report(0), &["O_DIRECT"]);
    for directory in [memory.to_str().unwrap(), "/no/such/directory"] {
        let report = pincache("transfer -d 0").env("TMPDIR", directory).report(0);
        assert_falls_back(report, &["O_DIRECT", directory]);
    }
}

#[test]
fn many_threads_fit_a_small_memlock_limit() {
    if skipped_without(&[IoUring]) {
        return;
    }
    let report =
        pincache("transfer -d 0 --threads 16 --backend io_uring").ordinary_user(MIB).report(0);
    assert_sound(&report);
    assert_eq!(report["threads"], 16);
}

#[test]
fn each_monitor_keeps_the_bytes_right() {
    if skipped_without(&[IoUring, Userfaultfd]) {
        return;
    }
    for (option, rung) in
        [("auto", "hooks+userfaultfd"), ("hooks", "hooks"), ("userfaultfd", "userfaultfd")]
    {
        let report = pincache("transfer -d 100ms --monitor").arg(option).report(0);
        assert_sound(&report);
        assert_eq!(report["monitor"], rung);
    }
}

#[test]
fn the_check_fails_when_nobody_reports_frees() {
    if skipped_without(&[IoUring]) {
        return;
    }
    for line in ["transfer -d 0 --monitor external", "transfer -d 0 --monitor external --buffered"]
    {
        let report = pincache(line).ordinary_user(8 * MIB).report(1);
        for way in WAYS {
            assert_eq!(count(&report, way, "wrong_bytes") > 0, way == "cached", "{report:#}");
        }
    }
}

#[test]
fn the_check_fails_even_for_zeros_which_fresh_pages_hold_already() {
    if skipped_without(&[IoUring]) {
        return;
    }
    let zeros = file_of(&[0; 100_000]);
    let outcome = pincache("transfer -d 0 --threads 1 --monitor external").arg(zeros.path()).run();
    assert_eq!(outcome.status, Some(1), "{outcome:?}");
    assert_mentions(&outcome.stdout, &["FAILED", "wrong bytes are expected"]);
    assert!(!outcome.stdout.contains("Caching"), "a failed run has no verdict: {outcome:?}");
}

#[test]
fn files_of_any_length_are_moved_whole_and_left_alone() {
    for len in [1, 4097, 3_000_001] {
        let bytes: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
        let file = file_of(&bytes);
        let report = pincache("transfer -d 0").arg(file.path()).report(0);
        assert_sound(&report);
        assert_eq!(report["source_bytes"], len);
        assert!(fs::read(&file).unwrap() == bytes);
    }
}

#[test]
fn it_falls_back_to_mlock_and_says_what_that_cannot_show() {
    let blocked =
        pincache("transfer -d 0").ordinary_user(8 * MIB).blocking(IoUring).blocking(Userfaultfd);
    let report = blocked.report(0);
    assert_sound(&report);
    assert_eq!(report["backend"], "mlock");
    assert_eq!(report["can_show_staleness"], false);
    assert_eq!(report.get("rings"), Some(&Value::Null));
    assert_mentions(&report["notes"], &["io_uring does not work", "cannot show staleness"]);
}

#[test]
fn what_is_asked_for_by_name_never_falls_back() {
    pincache("transfer --backend io_uring")
        .blocking(IoUring)
        .assert_refuses(&["io_uring", "not permitted"]);
    pincache("transfer --monitor userfaultfd")
        .blocking(Userfaultfd)
        .assert_refuses(&["userfaultfd"]);
}

#[test]
fn a_memlock_limit_of_zero_is_named() {
    pincache("transfer").ordinary_user(0).assert_refuses(&["memlock"]);
}

#[test]
fn the_text_report_has_the_figures_and_no_progress_bar_in_a_pipe() {
    let outcome = pincache("transfer -d 0").run();
    assert_eq!((outcome.status, outcome.stderr.as_str()), (Some(0), ""));
    let words = [
        "monitor",
        "registered each time",
        "plain I/O",
        "bounce buffer",
        "CPU time per byte",
        "noise",
        "throughput",
        "hit rate",
        "peak pinned",
        "Every byte was right",
    ];
    assert_mentions(&outcome.stdout, &words);
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let terminal = openpty(None, None).unwrap();
    let screen = thread::spawn(move || {
        let mut drawn = Vec::new();
        // Ends with EIO when the program's side is closed.
        let _ = File::from(terminal.master).read_to_end(&mut drawn);
        drawn
    });
    let outcome = pincache("transfer -d 200ms").env("TERM", "xterm").stderr(terminal.slave).run();
    assert_eq!(outcome.status, Some(0));
    assert_mentions(&String::from_utf8_lossy(&screen.join().unwrap()), &["cached", "%"]);
}

#[test]
fn a_bad_file_gets_a_plain_message() {
    let directory = tempdir().unwrap();
    let fifo = directory.path().join("fifo");
    nix::unistd::mkfifo(&fifo, Mode::S_IRWXU).unwrap();
    let unreadable = file_of(b"secret");
    fs::set_permissions(&unreadable, Permissions::from_mode(0o000)).unwrap();

    pincache("transfer")
        .arg(directory.path().join("absent"))
        .assert_refuses(&["absent", "No such file"]);
    pincache("transfer").arg(file_of(b"").path()).assert_refuses(&["is empty"]);
    pincache("transfer").arg(directory.path()).assert_refuses(&["not a regular file"]);
    pincache("transfer").arg(&fifo).assert_refuses(&["not a regular file"]);
    pincache("transfer")
        .arg(unreadable.path())
        .ordinary_user(MIB)
        .assert_refuses(&["Permission denied"]);
}

#[test]
fn a_bad_option_or_setting_is_named() {
    for (option, value) in [
        ("--threads", "0"),
        ("--threads", "many"),
        ("--duration", "-1"),
        ("--duration", "NaN"),
        ("--duration", "1e400"),
        ("--duration", "soon"),
        ("--backend", "floppy"),
        ("--monitor", "hope"),
    ] {
        pincache("transfer").arg(option).arg(value).assert_refuses(&[option, value]);
    }
    pincache("transfer")
        .env("PINCACHE_MAX_BYTES", "lots")
        .assert_refuses(&["PINCACHE_MAX_BYTES", "lots"]);
}

#[test]
fn settings_come_from_the_environment_and_options_beat_them() {
    let with_settings =
        |line| pincache(line).env("PINCACHE_MONITOR", "external").env("PINCACHE_MAX_REGIONS", "8");
    assert_eq!(with_settings("transfer -d 0 --backend mlock").report(0)["monitor"], "external");

    let report = with_settings("transfer -d 0 --monitor auto").report(0);
    assert_ne!(report["monitor"], "external");
    assert!(count(&report, "cached", "evictions") > 0);
}

#[test]
fn a_report_that_cannot_be_written_is_an_error() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    pincache("transfer -d 0").stdout(full).assert_refuses(&["cannot print the report"]);
}
