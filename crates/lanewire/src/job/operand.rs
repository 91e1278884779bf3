//! The buffers of a non-blocking collective, which may lie on a device.

use std::marker::PhantomData;

use crate::{api::DeviceBuffer, memory::Element, redaction::impl_debug};

/// Where the elements of a collective's buffer lie. `S` is a slice.
#[derive(Debug)]
pub enum Elements<'a, S> {
    /// In host memory.
    Host(S),
    /// In a GPU's memory. The collective works on a copy of them in the host's.
    Device(&'a DeviceBuffer),
}

/// What a non-blocking collective reads: any owner of a slice, or a [`DeviceArray`].
pub trait Input<T>: Send + 'static {
    /// It is called once, when the collective starts.
    fn elements(&self) -> Elements<'_, &[T]>;
}

/// What a non-blocking collective writes: any owner of a mutable slice, or a [`DeviceArray`].
pub trait Output<T>: Send + 'static {
    /// It is called once, when the collective starts.
    fn elements_mut(&mut self) -> Elements<'_, &mut [T]>;
}

impl<T, B: AsRef<[T]> + Send + 'static> Input<T> for B {
    fn elements(&self) -> Elements<'_, &[T]> {
        Elements::Host(self.as_ref())
    }
}

impl<T, B: AsMut<[T]> + Send + 'static> Output<T> for B {
    fn elements_mut(&mut self) -> Elements<'_, &mut [T]> {
        Elements::Host(self.as_mut())
    }
}

/// A [`DeviceBuffer`] as an array of `T`, for the non-blocking collectives.
///
/// ```no_run
/// # use lanewire::{DeviceArray, DeviceBuffer, Operation};
/// # let mut job = lanewire::Job::from_env()?;
/// # let world = job.world()?;
/// let gradients = DeviceBuffer::allocate(0, 4 << 20)?;
/// let sum = world.start_allreduce(&mut job, DeviceArray::<f32>::new(gradients.clone()), Operation::Sum);
/// job.wait(sum)?;
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Clone)]
pub struct DeviceArray<T>(DeviceBuffer, PhantomData<T>);

impl<T: Element> DeviceArray<T> {
    /// The buffer must hold a whole number of elements, which the collective checks.
    pub fn new(buffer: DeviceBuffer) -> Self {
        Self(buffer, PhantomData)
    }

    /// The buffer.
    pub fn buffer(&self) -> &DeviceBuffer {
        &self.0
    }
}

impl<T: Element> Input<T> for DeviceArray<T> {
    fn elements(&self) -> Elements<'_, &[T]> {
        Elements::Device(&self.0)
    }
}

impl<T: Element> Output<T> for DeviceArray<T> {
    fn elements_mut(&mut self) -> Elements<'_, &mut [T]> {
        Elements::Device(&self.0)
    }
}

impl_debug!([T] DeviceArray<T>, |self| { buffer: self.0, .. });
