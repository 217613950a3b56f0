//! The memory limit of this process's control group, as a batch system or a container sets it.

use std::fs;
use std::path::Path;

pub(super) fn memory_limit() -> Option<usize> {
    tightest_limit(&fs::read_to_string("/proc/self/cgroup").ok()?, Path::new("/sys/fs/cgroup"))
}

/// Looks from each of `groups` up to the root, since a container sees only its own part of the path.
fn tightest_limit(groups: &str, mounts: &Path) -> Option<usize> {
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        // Version 2 has one hierarchy, which names no controller.
        let file = match controllers {
            "" => "memory.max",
            _ if controllers.split(',').any(|name| name == "memory") => "memory.limit_in_bytes",
            _ => return None,
        };
        let read =
            |group: &Path| fs::read_to_string(mounts.join(controllers).join(group).join(file));
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| read(group).ok()?.trim().parse().ok()).min()
    };
    groups.lines().filter_map(limit_of).min()
}

#[cfg(all(test, not(pincache_loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_above_the_group_counts_in_either_version() {
        let mounts = std::env::temp_dir().join(format!("pincache-cgroup-{}", std::process::id()));
        for (file, limit) in [
            ("job/memory.max", "2000\n"),
            ("job/step/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "9000\n"),
            ("memory/job/memory.limit_in_bytes", "1000\n"),
            ("memory/job/step/memory.limit_in_bytes", "9223372036854771712\n"),
        ] {
            fs::create_dir_all(mounts.join(file).parent().unwrap()).unwrap();
            fs::write(mounts.join(file), limit).unwrap();
        }
        let limits =
            ["0::/job/step", "5:cpu:/\n4:memory:/job/step\n0::/", "4:memory:/hidden", "5:cpu:/job"]
                .map(|groups| tightest_limit(groups, &mounts));
        fs::remove_dir_all(mounts).unwrap();
        assert_eq!(limits, [Some(2000), Some(1000), Some(9000), None]);
    }
}
