use memra_core::testing::CountingAllocator;
use memra_tensor::{DType, Error, Root};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn allocations_for_views(shape: &[usize], axes: &[usize]) -> Result<usize, Error> {
    let mut root = Root::from_vec(vec![0f32; 128]);
    let strides = root.view(DType::F32, shape)?.strides().to_vec();
    let before = ALLOCATOR.allocations();
    let span = root.span(0, 512)?.subspan(0, 512)?;
    root.slice::<f32>(span)?;
    let view = root.view(DType::F32, shape)?.permute(axes)?.flip(0)?.narrow(1, 0, 1)?;
    view.reshape(view.shape())?.select(2, 1)?.keep_alive();
    let mut view = root.view_strided_mut(span, DType::F32, shape, &strides)?;
    view.reborrow().split_at(3, 1)?.1.as_view();
    Ok(ALLOCATOR.allocations() - before)
}

#[test]
fn spans_and_views_of_up_to_six_dimensions_allocate_nothing() {
    assert_eq!(allocations_for_views(&[2; 6], &[5, 4, 3, 2, 1, 0]).unwrap(), 0);
    assert_ne!(allocations_for_views(&[2; 7], &[6, 5, 4, 3, 2, 1, 0]).unwrap(), 0);
}
