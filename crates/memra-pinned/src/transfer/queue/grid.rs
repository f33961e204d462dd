//! Launching a [grid](crate::transfer::grid).

use bytemuck::{Pod, Zeroable};
use memra_core::Launch;

use super::Transfer;
use crate::transfer::grid::{Column, Row};
use crate::transfer::piece::Entry;
use crate::transfer::scratch::GRID_ENTRIES;
use crate::transfer::{Direction, twin};
use crate::{Checksum, Error};

/// A smaller grid is listed piece by piece, which spares it a copy to the device.
const FEWEST_CELLS: usize = 1024;

/// Mirrors `Grid` in `kernels/transfer.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    columns: u64,
    rows: u64,
    sums: u64,
    column_count: u32,
    row_count: u32,
}

impl Transfer<'_> {
    /// Adds a [`Direction::Local`] piece for each column of each row.
    ///
    /// # Safety
    ///
    /// As for [`push`](Self::push) with each of those pieces.
    #[doc(hidden)]
    pub unsafe fn push_grid(&mut self, columns: &[Column], rows: &[Row]) -> Result<(), Error> {
        if let Some(row) = rows.iter().find(|row| row.page >= self.pages as u64) {
            return Err(Error::NoSuchPage { page: row.page as usize, pages: self.pages });
        }
        self.turn(Direction::Local)?;
        let columns: Vec<_> = columns.iter().flat_map(|column| column.cut()).collect();
        if columns.len() * rows.len() < FEWEST_CELLS {
            let mut cells =
                rows.iter().flat_map(|row| columns.iter().map(|column| column.cell(row)));
            return cells.try_for_each(|cell| self.append(cell));
        }
        self.launch()?;
        for columns in columns.chunks(GRID_ENTRIES / 2) {
            rows.chunks(GRID_ENTRIES - columns.len())
                .try_for_each(|rows| self.launch_grid(columns, rows))?;
        }
        Ok(())
    }

    fn launch_grid(&mut self, columns: &[Column], rows: &[Row]) -> Result<(), Error> {
        while self.list.len() < columns.len() + rows.len() {
            self.turn_list()?;
        }
        let (copier, stream) = (self.copier, self.stream);
        let listed = self.take_from_list(columns.len() + rows.len());
        listed[..columns.len()].copy_from_slice(bytemuck::cast_slice(columns));
        listed[columns.len()..].copy_from_slice(bytemuck::cast_slice(rows));
        let (list, bytes) = (listed.as_ptr() as u64, size_of_val(listed));
        let (column_count, row_count) = (columns.len() as u32, rows.len() as u32);
        let sums = self.scratch().running_sums();
        let at = |list| Arguments {
            columns: list,
            rows: list + size_of_val(columns) as u64,
            sums,
            column_count,
            row_count,
        };
        let Some(kernels) = &copier.0.kernels else {
            let grid = at(list);
            // SAFETY: the caller vouches for the pieces, and the scratch is kept until they ran.
            return Ok(unsafe { stream.run_on_host(move |link| run_twin(grid, link)) }?);
        };
        let on_device = self.scratch().device_grid(copier.device())?;
        // A warp to a cell.
        let shape = Launch::new((column_count * row_count).div_ceil(4), 128);
        // SAFETY: as above. The buffer holds any grid, and the stream orders its uses.
        unsafe {
            stream.copy(on_device, list, bytes)?;
            Ok(stream.launch(&kernels.grid, shape, &at(on_device))?)
        }
    }
}

/// # Safety
///
/// The grid's lists, pieces and sums must be valid.
unsafe fn run_twin(grid: Arguments, link: &mut memra_core::Link<'_>) {
    // SAFETY: the caller vouches for all of them.
    unsafe {
        let columns =
            std::slice::from_raw_parts(grid.columns as *const Column, grid.column_count as usize);
        for row in std::slice::from_raw_parts(grid.rows as *const Row, grid.row_count as usize) {
            for column in columns {
                let cell: [Entry; 1] = [column.cell(row)];
                twin::run(&cell, grid.sums as *mut Checksum, Direction::Local, link);
            }
        }
    }
}
