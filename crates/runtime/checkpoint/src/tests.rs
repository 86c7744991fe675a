use crate::{Folder, Snapshot};
use allrail_types::{DType, ErrorKind};
use std::fs;
use std::path::Path;

fn snapshot(step: u8) -> Snapshot {
    let mut snapshot = Snapshot::default();
    snapshot.add("flags", DType::Bool, &[3], &[1, 0, 1]).unwrap();
    snapshot.add("weights", DType::U16, &[2, 1], &[step, 0, 7, 0]).unwrap();
    snapshot
}

fn names(path: &Path) -> Vec<String> {
    let name = |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string();
    let mut names: Vec<_> = fs::read_dir(path).unwrap().flat_map(name).collect();
    names.sort();
    names
}

#[test]
fn a_file_of_version_1_opens_whole() {
    let place = tempfile::tempdir().unwrap();
    let sample = include_bytes!("../fixtures/checkpoint-1.safetensors");
    fs::write(place.path().join("step-5.safetensors"), sample).unwrap();
    let folder = Folder::open(place.path()).unwrap();
    let mut checkpoint = folder.open_newest(|line| panic!("{line}")).unwrap();
    let mut bytes = [0; 4];
    checkpoint.read("weights", DType::U16, &mut bytes).unwrap();
    assert_eq!((checkpoint.step, bytes), (5, [5, 0, 7, 0]));
    assert_eq!(checkpoint.check_shape("weights", &[2]), Ok(()));
    let turned = checkpoint.check_shape("weights", &[1, 2]).unwrap_err().to_string();
    assert!(turned.ends_with("of shape [2, 1] where this member has [1, 2]"), "{turned}");
    let unread = checkpoint.check_all_read().unwrap_err().to_string();
    assert!(unread.ends_with(r#"has "flags", but this member has not"#), "{unread}");
    let other = checkpoint.read("flags", DType::U16, &mut bytes).unwrap_err().to_string();
    assert!(other.ends_with("3 BOOL elements where this member has 2 U16 elements"), "{other}");
    checkpoint.read("flags", DType::Bool, &mut bytes[..3]).unwrap();
    assert_eq!((checkpoint.check_all_read(), &bytes[..3]), (Ok(()), &[1, 0, 1][..]));
}

#[test]
fn two_checkpoints_are_kept_and_the_users_files_are_left_alone() {
    let place = tempfile::tempdir().unwrap();
    let folder = Folder::open(place.path()).unwrap();
    for name in ["step-1.best.safetensors", "step-1.x7.draft", "notes"] {
        fs::write(place.path().join(name), "").unwrap();
    }
    (1..=3).for_each(|step| folder.save(step, snapshot(0)).unwrap());
    let kept = ["step-000000000002.safetensors", "step-000000000003.safetensors"];
    assert_eq!(names(place.path()), ["notes", kept[0], kept[1], "step-1.best.safetensors"]);
}

#[test]
fn a_file_that_is_cut_short_or_changed_gives_way_to_the_one_before() {
    let place = tempfile::tempdir().unwrap();
    let folder = Folder::open(place.path()).unwrap();
    (1..=2).for_each(|step| folder.save(step.into(), snapshot(step)).unwrap());
    let newest = folder.open_newest(drop).unwrap().path;
    let whole = fs::read(&newest).unwrap();
    let changed = [&whole[..whole.len() - 1], &[0]].concat();
    for damaged in (0..whole.len()).map(|length| &whole[..length]).chain([&changed[..]]) {
        fs::write(&newest, damaged).unwrap();
        let mut warnings = Vec::new();
        let step = folder.open_newest(|line| warnings.push(line)).unwrap().step;
        assert_eq!((step, warnings.len()), (1, 1), "with {} bytes", damaged.len());
    }
    fs::remove_file(place.path().join("step-000000000001.safetensors")).unwrap();
    let error = folder.open_newest(drop).map(drop).unwrap_err();
    assert!(error.to_string().contains("no checkpoint there is whole"), "{error}");
}

#[test]
fn a_later_version_is_refused_and_not_skipped() {
    let place = tempfile::tempdir().unwrap();
    let folder = Folder::open(place.path()).unwrap();
    folder.save(1, snapshot(1)).unwrap();
    let header = br#"{"__metadata__":{"allrail.version":"2"}}"#;
    let file = [&(header.len() as u64).to_le_bytes()[..], header].concat();
    fs::write(place.path().join("step-2.safetensors"), file).unwrap();
    let error = folder.open_newest(drop).map(drop).unwrap_err();
    assert!(error.to_string().contains("it has version 2, but this allrail reads version 1"));
}

#[test]
fn a_name_is_used_once() {
    let error = snapshot(0).add("flags", DType::U8, &[], &[0]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
}
