//! Whether rocBLAS has kernels for a GPU. If it has none, its first matmul aborts the process.
//!
//! This follows the search in rocBLAS's `tensile_host.cpp`. Where a packager has changed that, the answer may be a
//! needless no, which `ROCBLAS_TENSILE_LIBPATH` overcomes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::Result;
use crate::error::ensure;

const VARIABLE: &str = "ROCBLAS_TENSILE_LIBPATH";
/// Beside the library, in the order in which it tries them.
const FOLDERS: [&str; 5] =
    ["../../Tensile/library", "library", "../rocblas/library", "../Tensile/library", "rocblas/library"];

/// Refuses the rocBLAS at `library` unless it will find its kernels for `arch`.
pub fn check(library: &Path, arch: &str) -> Result<()> {
    let named = std::env::var_os(VARIABLE).map(PathBuf::from);
    let cause = if named.is_some() { format!(", which {VARIABLE} names") } else { String::new() };
    let folder = named.unwrap_or_else(|| folder_of(library));
    ensure!(has_kernels(&folder, arch), Config, "rocBLAS has no kernels for {arch} in {}{cause}", folder.display());
    Ok(())
}

fn folder_of(library: &Path) -> PathBuf {
    let [first @ .., last] = FOLDERS.map(|folder| library.with_file_name(folder));
    first.into_iter().find(|folder| folder.exists()).unwrap_or(last)
}

/// Kernels are a catalogue, which may be the architecture's own or one for all, and code objects.
fn has_kernels(folder: &Path, arch: &str) -> bool {
    let folder = Some(folder.join(arch)).filter(|own| own.exists()).unwrap_or(folder.to_owned());
    let is_whole = |path: &Path| File::open(path).and_then(|file| file.metadata()).is_ok_and(|file| file.len() > 0);
    let has_catalogue = |ending| {
        let names = [format!("_lazy_{arch}"), format!("_{arch}"), String::new()];
        let paths = names.map(|name| folder.join(format!("TensileLibrary{name}.{ending}")));
        paths.iter().find(|path| path.exists()).is_some_and(|path| is_whole(path))
    };
    let is_code = |name: &str| name.ends_with("co") && name.split(['_', '-', '.']).any(|word| word == arch);
    let mut files = fs::read_dir(&folder).into_iter().flatten().flatten();
    ["dat", "yaml"].into_iter().any(has_catalogue) && files.any(|file| is_code(&file.file_name().to_string_lossy()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_needs_a_catalogue_and_code_of_its_own_where_rocblas_looks() {
        for (files, expected) in [
            ("rocblas/library/TensileLibrary_lazy_gfx1031.dat rocblas/library/Kernels.so-000-gfx1031.hsaco", true),
            ("rocblas/library/gfx1031/TensileLibrary_gfx1031.dat rocblas/library/gfx1031/T_gfx1031.co", true),
            ("library/TensileLibrary.dat library/TensileLibrary_gfx1031.co", true),
            ("library/TensileLibrary.dat library/TensileLibrary_gfx1030.co", false),
            ("rocblas/library/TensileLibrary_lazy_gfx1030.dat rocblas/library/T_gfx1031.co", false),
            ("library/stray rocblas/library/TensileLibrary_gfx1031.dat rocblas/library/T_gfx1031.co", false),
            ("librocblas.so.5", false),
        ] {
            let root = tempfile::tempdir().unwrap();
            let libraries = root.path().join("rocm/lib");
            for path in files.split(' ').map(|file| libraries.join(file)) {
                fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, "kernels")).unwrap();
            }
            assert_eq!(has_kernels(&folder_of(&libraries.join("librocblas.so.5")), "gfx1031"), expected, "{files}");
        }
    }
}
