//! The formats that Strata reads, with their sizes.

macro_rules! formats {
    ($($name:ident = $id:literal: $values:literal in $bytes:literal,)+) => {
        /// A weight format, under its ggml name and number.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[allow(non_camel_case_types)]
        pub enum Format {
            $($name = $id,)+
        }

        impl Format {
            pub const ALL: &[Self] = &[$(Self::$name,)+];

            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)+
                }
            }

            pub const fn block_values(self) -> usize {
                match self {
                    $(Self::$name => $values,)+
                }
            }

            pub const fn block_bytes(self) -> usize {
                match self {
                    $(Self::$name => $bytes,)+
                }
            }
        }
    };
}

formats! {
    F32 = 0: 1 in 4,
    F16 = 1: 1 in 2,
    Q4_0 = 2: 32 in 18,
    Q4_1 = 3: 32 in 20,
    Q5_0 = 6: 32 in 22,
    Q5_1 = 7: 32 in 24,
    Q8_0 = 8: 32 in 34,
    Q2_K = 10: 256 in 84,
    Q3_K = 11: 256 in 110,
    Q4_K = 12: 256 in 144,
    Q5_K = 13: 256 in 176,
    Q6_K = 14: 256 in 210,
    IQ2_XXS = 16: 256 in 66,
    IQ2_XS = 17: 256 in 74,
    IQ3_XXS = 18: 256 in 98,
    IQ1_S = 19: 256 in 50,
    IQ4_NL = 20: 32 in 18,
    IQ3_S = 21: 256 in 110,
    IQ2_S = 22: 256 in 82,
    IQ4_XS = 23: 256 in 136,
    IQ1_M = 29: 256 in 56,
    BF16 = 30: 1 in 2,
    TQ1_0 = 34: 256 in 54,
    TQ2_0 = 35: 256 in 66,
    MXFP4 = 39: 32 in 17,
    NVFP4 = 40: 64 in 36,
    Q1_0 = 41: 128 in 18,
    Q2_0 = 42: 64 in 18,
    F8_E4M3 = 43: 1 in 1,
}

impl Format {
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|&format| format as u32 == id)
    }

    /// Whether the values are integer codes with scales, which meet 8-bit activations, rather than floats.
    pub const fn is_quantised(self) -> bool {
        self.block_values() > 1
    }

    /// The size of `values` values, a whole number of blocks.
    pub const fn bytes(self, values: usize) -> usize {
        values / self.block_values() * self.block_bytes()
    }
}
