//! The codebooks of the formats that look their values up. No formula yields them.
//!
//! A grid is its entries one after another, each 8 signed bytes (4 for IQ3).

/// 256 entries of 8.
pub static IQ2_XXS: &[u8; 2048] = include_bytes!("grids/IQ2_XXS.grid");
/// 512 entries of 8.
pub static IQ2_XS: &[u8; 4096] = include_bytes!("grids/IQ2_XS.grid");
/// 1024 entries of 8.
pub static IQ2_S: &[u8; 8192] = include_bytes!("grids/IQ2_S.grid");
/// 256 entries of 4.
pub static IQ3_XXS: &[u8; 1024] = include_bytes!("grids/IQ3_XXS.grid");
/// 512 entries of 4.
pub static IQ3_S: &[u8; 2048] = include_bytes!("grids/IQ3_S.grid");
/// 2048 entries of 8, each -1, 0 or 1. IQ1_M shares it.
pub static IQ1_S: &[u8; 16384] = include_bytes!("grids/IQ1_S.grid");

/// The levels of IQ4_NL and IQ4_XS.
pub const IQ4: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// The levels of MXFP4 and NVFP4, doubled to make them whole.
pub const FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
