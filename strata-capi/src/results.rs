//! Hands data to C, so that one `strata_free` releases a result and all that it points to.

use std::any::Any;
use std::ffi::{c_char, c_void};
use std::ptr;

/// Keeps alive what a struct for C points to.
#[derive(Default)]
pub struct Arena(Vec<Box<dyn Any>>);

impl Arena {
    /// Text may hold NUL, as a model can write one. C then sees less of it, unless it is also given the length.
    pub fn text(&mut self, text: &str) -> *const c_char {
        self.list(with_nul(text)).cast()
    }

    pub fn optional_text(&mut self, text: Option<&str>) -> *const c_char {
        text.map_or(ptr::null(), |text| self.text(text))
    }

    pub fn list<T: 'static>(&mut self, items: Vec<T>) -> *const T {
        let start = items.as_ptr();
        self.0.push(Box::new(items));
        start
    }

    /// Gives C a copy of `items`, with this arena stored in front of it.
    pub fn release<T: Copy>(self, items: &[T]) -> *mut T {
        const { assert!(align_of::<T>() <= align_of::<Word>() && size_of::<*mut Owner>() <= size_of::<Word>()) };
        let mut words: Vec<Word> = vec![0; 1 + size_of_val(items).div_ceil(size_of::<Word>())];
        let start = words.as_mut_ptr();
        let owner = Box::into_raw(Box::new(Owner { _words: words, _arena: self }));
        // SAFETY: the words have room and alignment for the pointer and then the items, and stay where they are.
        unsafe {
            start.cast::<*mut Owner>().write(owner);
            let copy = start.add(1).cast();
            ptr::copy_nonoverlapping(items.as_ptr(), copy, items.len());
            copy
        }
    }

    /// Gives C one struct.
    pub fn release_one<T: Copy>(make: impl FnOnce(&mut Self) -> T) -> *mut T {
        let mut arena = Self::default();
        let item = make(&mut arena);
        arena.release(&[item])
    }

    /// Gives C pointers to structs, and then null. An array of the structs themselves would fix their size for ever.
    pub fn release_list<Item, T: 'static>(items: &[Item], make: impl Fn(&Item, &mut Self) -> T) -> *mut *const T {
        let mut arena = Self::default();
        let place = |item| {
            let made = make(item, &mut arena);
            arena.list(vec![made])
        };
        let pointers: Vec<_> = items.iter().map(place).chain([ptr::null()]).collect();
        arena.release(&pointers)
    }
}

pub fn with_nul(text: &str) -> Vec<u8> {
    [text.as_bytes(), &[0]].concat()
}

pub fn release_text(text: &str) -> *mut c_char {
    Arena::default().release(&with_nul(text)).cast()
}

type Word = u64;

struct Owner {
    _words: Vec<Word>,
    _arena: Arena,
}

/// Releases a result that is not a handle: a string, an array, a struct or a list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn strata_free(result: *mut c_void) {
    if !result.is_null() {
        // SAFETY: every such result comes from `Arena::release`, which left its owner in the word before it.
        drop(unsafe { Box::from_raw(result.cast::<Word>().sub(1).cast::<*mut Owner>().read()) });
    }
}
