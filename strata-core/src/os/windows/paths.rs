//! The usual places.

use std::env;
use std::path::{Path, PathBuf};

use super::library::library_path;

/// Between the paths of a list.
pub const PATH_SEPARATOR: &str = ";";
/// Names the folder of temporary files.
pub const TEMP_VARIABLE: &str = "TMP";

/// Where `strata-setup` installs unless it is given a prefix. `None` if the user has no profile.
pub fn default_prefix() -> Option<PathBuf> {
    Some(Path::new(&env::var_os("LOCALAPPDATA")?).join(r"Programs\Strata")).filter(|path| path.is_absolute())
}

/// The file of the running library, or of the program that it is linked into.
pub fn own_path() -> Option<PathBuf> {
    // It may have been loaded through a link. Some RAM disks and network drives cannot tell.
    library_path(own_path as *const _).map(|path| dunce::canonicalize(&path).unwrap_or(path))
}

/// Whether two paths without links would name one file.
pub fn is_same_name(first: &Path, second: &Path) -> bool {
    first.to_string_lossy().to_uppercase() == second.to_string_lossy().to_uppercase()
}
