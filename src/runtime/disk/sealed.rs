//! Small files that are replaced whole: a line with the format's version and a checksum, then JSON.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use crc_fast::CrcAlgorithm::Crc32Iscsi;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::engine::meta::Format;
use crate::runtime::net::descriptors::patiently;

const MAGIC: &str = "flotilla ";
const VERSION: u32 = Format::NEWEST.number();

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is damaged or missing; rebuild this member from its peers or a backup, as docs/recovery.md describes")]
pub struct Damaged(PathBuf);

/// When it returns the new contents are durable. A crash before that leaves the old or the new.
pub fn write(path: &Path, value: &impl Serialize) -> anyhow::Result<()> {
    write_as(Format::V1, path, value)
}

/// A build that doesn't read `format` refuses the file, and says so.
pub fn write_as(format: Format, path: &Path, value: &impl Serialize) -> anyhow::Result<()> {
    let body = serde_json::to_string_pretty(value)? + "\n";
    let text = format!("{MAGIC}{} {}\n{body}", format.number(), checksum(body.as_bytes()));
    let draft = path.with_extension("new");
    let replace = || {
        let mut file = patiently(|| File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft))?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        patiently(|| File::open(path.parent().expect("a file is in a directory")))?.sync_all()
    };
    replace().with_context(|| format!("can't write {path:?}"))
}

pub fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    Ok(read_with_format(path)?.1)
}

pub fn read_with_format<T: DeserializeOwned>(path: &Path) -> anyhow::Result<(Format, T)> {
    let damaged = || Damaged(path.to_owned());
    let bytes = match patiently(|| fs::read(path)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Err(damaged().into()),
        read => read.with_context(|| format!("can't read {path:?}"))?,
    };
    let (head, body) = str::from_utf8(&bytes).ok().and_then(|text| text.split_once('\n')).with_context(damaged)?;
    let (version, stated) = head.strip_prefix(MAGIC).and_then(|rest| rest.split_once(' ')).with_context(damaged)?;
    let version: u32 = version.parse().with_context(damaged)?;
    ensure!(
        version <= VERSION,
        "{path:?} has format {version}, and this build reads up to {VERSION}: run the newer Flotilla that wrote it"
    );
    ensure!(version > 0 && stated == checksum(body.as_bytes()), damaged());
    Ok((Format::shared_with(version), serde_json::from_str(body).with_context(damaged)?))
}

fn checksum(body: &[u8]) -> String {
    format!("{:08x}", crc_fast::checksum(Crc32Iscsi, body))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_flipped_bit_or_truncation_yields_a_value() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        write(&path, &[7_u64, 9]).unwrap();
        assert_eq!(read::<[u64; 2]>(&path).unwrap(), [7, 9]);
        let intact = fs::read(&path).unwrap();
        for bit in 0..intact.len() * 8 {
            let mut damaged = intact.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            for bytes in [&damaged[..], &intact[..bit / 8]] {
                fs::write(&path, bytes).unwrap();
                assert!(read::<[u64; 2]>(&path).is_err(), "bit {bit}");
            }
        }
    }
}
