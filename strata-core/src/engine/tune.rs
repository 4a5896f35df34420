//! Shows the GPU's tuner a model's matrices.

use super::plan::model_path;
use crate::backend::Declared;
use crate::gguf::Gguf;
use crate::gpu::{GemmTable, GemmTuning};
use crate::model::Outline;
use crate::{Config, Result};

impl GemmTuning {
    /// Measures the config's model on its first GPU. That gives a table of Strata's own tiles, and one of rocBLAS's
    /// kernels if it is installed. `progress` gets the rows that are done and their total.
    pub fn run(&self, config: &Config, progress: impl FnMut(usize, usize)) -> Result<Vec<GemmTable>> {
        let settings = config.resolve()?;
        let mut declared = Declared::default();
        let mut vocabulary = 0;
        if settings.model.is_some() || self.cases.is_empty() {
            vocabulary = Outline::new(&Gguf::open(model_path(&settings)?)?, None, false, &mut declared)?.vocabulary();
        }
        self.measure(&settings, &declared, vocabulary, progress)
    }
}
