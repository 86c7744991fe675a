//! Which NUMA node a device is attached to, and which processors that node has.

use std::path::Path;

/// The node of the device with this folder in sysfs. A virtual device has none.
pub(crate) fn node_of(folder: &Path) -> Option<u32> {
    // The kernel writes -1 if it does not know.
    std::fs::read_to_string(folder.join("device/numa_node")).ok()?.trim().parse().ok()
}

/// The numbers of a node's processors.
pub fn processors_of(node: u32) -> Vec<usize> {
    let path = format!("/sys/devices/system/node/node{node}/cpulist");
    expand(&std::fs::read_to_string(path).unwrap_or_default())
}

/// Expands a list such as `0-3,8`.
fn expand(list: &str) -> Vec<usize> {
    let range = |entry: &str| {
        let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn lists_have_ranges_and_single_numbers_and_may_be_empty() {
        assert_eq!(super::expand("0-2,8,64-65\n"), [0, 1, 2, 8, 64, 65]);
        assert_eq!(super::expand("\n"), []);
    }
}
