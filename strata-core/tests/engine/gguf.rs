//! Reads the float tensors of a GGUF file and writes small ones, with none of the engine's code.

use std::collections::HashMap;
use std::path::Path;

use half::f16;

const ALIGNMENT: usize = 32;
const F32: usize = 0;
const F16: usize = 1;

pub struct File {
    pub bytes: Vec<u8>,
    /// Each tensor's shape, format and place in the data.
    pub tensors: HashMap<String, (Vec<usize>, usize, usize)>,
    data: usize,
}

fn number(bytes: &mut &[u8], size: usize) -> usize {
    bytes.split_off(..size).unwrap().iter().rfold(0, |number, &byte| number << 8 | usize::from(byte))
}

fn string(bytes: &mut &[u8]) -> String {
    let length = number(bytes, 8);
    String::from_utf8_lossy(bytes.split_off(..length).unwrap()).into()
}

fn skip_value(bytes: &mut &[u8], kind: usize) {
    match kind {
        8 => _ = string(bytes),
        9 => {
            let kind = number(bytes, 4);
            (0..number(bytes, 8)).for_each(|_| skip_value(bytes, kind));
        }
        _ => _ = number(bytes, [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8][kind]),
    }
}

impl File {
    pub fn read(path: &Path) -> Self {
        let bytes = std::fs::read(path).unwrap();
        let rest = &mut &bytes[8..];
        let tensor_count = number(rest, 8);
        for _ in 0..number(rest, 8) {
            string(rest);
            let kind = number(rest, 4);
            skip_value(rest, kind);
        }
        let mut tensors = HashMap::new();
        for _ in 0..tensor_count {
            let name = string(rest);
            let shape = (0..number(rest, 4)).map(|_| number(rest, 8)).collect();
            tensors.insert(name, (shape, number(rest, 4), number(rest, 8)));
        }
        Self { data: (bytes.len() - rest.len()).next_multiple_of(ALIGNMENT), tensors, bytes }
    }

    /// Calls `visit` with each value of a tensor in turn, and stores what it leaves.
    pub fn update(&mut self, name: &str, mut visit: impl FnMut(usize, &mut f32)) {
        let (shape, format, offset) = &self.tensors[name];
        assert!([F32, F16].contains(format), "{name} is quantised");
        let values = self.bytes[self.data + offset..].chunks_mut(4 >> format).take(shape.iter().product());
        for (index, bytes) in values.enumerate() {
            let mut value = match *bytes {
                [low, high] => f16::from_le_bytes([low, high]).to_f32(),
                _ => bytemuck::pod_read_unaligned(bytes),
            };
            visit(index, &mut value);
            match *format {
                F16 => bytes.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                _ => bytes.copy_from_slice(&value.to_le_bytes()),
            }
        }
    }
}

/// A name, a shape and its values.
pub type Tensor = (String, Vec<usize>, Vec<f32>);

/// A key whose value reads as a number is a float, and any other a string.
pub fn write(path: &Path, keys: &[(&str, &str)], tensors: &[Tensor]) {
    let string = |text: &str| [&text.len().to_le_bytes(), text.as_bytes()].concat();
    let mut header = [&b"GGUF\x03\0\0\0"[..], &tensors.len().to_le_bytes(), &keys.len().to_le_bytes()].concat();
    for (name, value) in keys {
        header.extend(string(name));
        header.extend(match value.parse::<f32>() {
            Ok(number) => [6_u32.to_le_bytes(), number.to_le_bytes()].concat(),
            Err(_) => [8_u32.to_le_bytes().into(), string(value)].concat(),
        });
    }
    let mut data = Vec::new();
    for (name, shape, values) in tensors {
        header.extend(string(name));
        header.extend((shape.len() as u32).to_le_bytes());
        header.extend(shape.iter().flat_map(|size| size.to_le_bytes()));
        header.extend((F32 as u32).to_le_bytes());
        header.extend(data.len().to_le_bytes());
        data.extend_from_slice(bytemuck::cast_slice(values));
        data.resize(data.len().next_multiple_of(ALIGNMENT), 0);
    }
    header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
    std::fs::write(path, [header, data].concat()).unwrap();
}
