//! Typed addresses in the GPU's memory, and a cursor that hands them out.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use super::driver::Address;

/// What a kernel sees as a `T*`. The host never follows it.
#[repr(transparent)]
pub struct Ptr<T>(Address, PhantomData<fn() -> T>);

impl<T> Ptr<T> {
    pub const NULL: Self = Self::at(0);

    pub const fn at(address: Address) -> Self {
        Self(address, PhantomData)
    }

    pub fn address(self) -> Address {
        self.0
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    /// `count` items further on. Null stays null.
    pub fn skip(self, count: usize) -> Self {
        if self.is_null() { self } else { Self::at(self.0 + (count * size_of::<T>()) as Address) }
    }

    pub fn cast<U>(self) -> Ptr<U> {
        Ptr::at(self.0)
    }
}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Default for Ptr<T> {
    fn default() -> Self {
        Self::NULL
    }
}

// SAFETY: it is a transparent wrapper of an integer.
unsafe impl<T> Zeroable for Ptr<T> {}
// SAFETY: as above.
unsafe impl<T: 'static> Pod for Ptr<T> {}

/// Lays arrays out one after another, each on a boundary that suits any load.
#[derive(Clone, Copy)]
pub struct Cursor {
    start: Address,
    next: Address,
}

impl Cursor {
    pub const ALIGNMENT: usize = 256;

    pub fn at(start: Address) -> Self {
        Self { start, next: start }
    }

    /// The bytes that `lay_out` takes.
    pub fn measure<T>(lay_out: impl FnOnce(&mut Self) -> T) -> usize {
        let mut cursor = Self::at(Self::ALIGNMENT as Address);
        lay_out(&mut cursor);
        cursor.taken()
    }

    pub fn take<T>(&mut self, count: usize) -> Ptr<T> {
        let array = Ptr::at(self.next);
        self.next += (count * size_of::<T>()).next_multiple_of(Self::ALIGNMENT) as Address;
        array
    }

    /// Moves on to where `other` is, unless it is further already.
    pub fn pass(&mut self, other: &Self) {
        self.next = self.next.max(other.next);
    }

    pub fn taken(&self) -> usize {
        (self.next - self.start) as usize
    }
}
