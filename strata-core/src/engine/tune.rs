//! Shows the GPU's tuner a model's matrices.

use super::plan::model_path;
use crate::backend::Backend;
use crate::gguf::Gguf;
use crate::gpu::{GemmTable, GemmTuning};
use crate::model::Model;
use crate::{Config, Result};

impl GemmTuning {
    /// Measures the config's model on its first GPU. That gives a table of Strata's own tiles, and one of rocBLAS's
    /// kernels if it is installed. `progress` gets the rows that are done and their total.
    pub fn run(&self, config: &Config, mut progress: impl FnMut(usize, usize)) -> Result<Vec<GemmTable>> {
        let settings = config.resolve()?;
        if settings.model.is_none() && !self.cases.is_empty() {
            return self.measure(&settings, None, &mut progress);
        }
        let gguf = Gguf::open(model_path(&settings)?)?;
        self.measure(&settings, Some(&|backend: &mut dyn Backend| Model::outline(&gguf, backend)), &mut progress)
    }
}
