//! Spans and strides against a model that lists every element.

use std::collections::BTreeSet;

use memra_tensor::{AccessRequest, DType, Error, Root, View};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::assert_refused;
use crate::providers::Opaque;

/// Every index of `shape`, in row-major order.
fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    shape.iter().fold(vec![vec![]], |heads, &size| {
        heads.iter().flat_map(|head| (0..size).map(move |i| [&head[..], &[i]].concat())).collect()
    })
}

fn offsets(shape: &[usize], strides: &[isize]) -> Vec<i128> {
    let dot = |index: &Vec<usize>| {
        index.iter().zip(strides).map(|(&i, &stride)| i as i128 * stride as i128).sum()
    };
    indices(shape).iter().map(dot).collect()
}

fn addresses(view: &View<'_>) -> Vec<i128> {
    let size = view.dtype().size() as i128;
    offsets(view.shape(), view.strides())
        .iter()
        .map(|o| view.address() as i128 + o * size)
        .collect()
}

/// The addresses of the elements whose index on `axis` is chosen.
fn filtered(view: &View<'_>, axis: usize, chosen: impl Fn(usize) -> bool) -> Vec<i128> {
    let all = indices(view.shape()).into_iter().zip(addresses(view));
    all.filter(|(index, _)| chosen(index[axis])).map(|(_, address)| address).collect()
}

fn dims(stride: impl Strategy<Value = isize>) -> impl Strategy<Value = (Vec<usize>, Vec<isize>)> {
    let size = prop_oneof![1 => Just(0usize), 12 => 1usize..5];
    vec((size, stride), 0..5).prop_map(|axes| axes.into_iter().unzip())
}

fn any_stride() -> impl Strategy<Value = isize> {
    prop_oneof![20 => -9isize..10, 1 => Just(isize::MIN), 1 => Just(isize::MAX), 1 => any::<isize>()]
}

fn any_size() -> impl Strategy<Value = usize> {
    prop_oneof![4 => 0usize..40, 1 => (0usize..40).prop_map(|less| usize::MAX - less)]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_span_is_granted_exactly_when_it_fits(cuts in vec((any_size(), any_size()), 1..3)) {
        let all: Vec<u8> = (0..60).collect();
        let root = Root::from_vec(all.clone());
        let (mut span, mut model) = (root.extent(), &all[..]);
        for (offset, len) in cuts {
            let expected = model.get(offset..).and_then(|rest| rest.get(..len));
            let granted = span.subspan(offset, len).ok();
            prop_assert_eq!(granted.map(|span| root.bytes(span).unwrap()), expected);
            (span, model) = granted.zip(expected).unwrap_or((span, model));
        }
    }

    #[test]
    fn a_request_passes_exactly_when_every_element_is_inside(
        (shape, strides) in dims(any_stride()),
        offset in any_size(),
        element_size in 1usize..5,
    ) {
        let root = Opaque::root(120);
        let size = element_size as i128;
        let first = offset as i128 * size;
        let inside = |o: &i128| first + o * size >= 0 && first + (o + 1) * size <= 120;
        let expected = first <= 120 && offsets(&shape, &strides).iter().all(inside);
        let request = AccessRequest::new(root.id(), 120, element_size, &shape, &strides).at(offset);
        prop_assert_eq!(root.access(request).is_ok(), expected);
    }

    #[test]
    fn a_view_stays_in_its_span_and_a_writable_one_never_overlaps(
        (shape, strides) in dims(any_stride()),
    ) {
        let mut root = Root::from_vec(vec![0i32; 40]);
        let span = root.span(8, 120).unwrap();
        let start = root.slice::<i32>(span).unwrap().as_ptr() as i128;
        let distinct: BTreeSet<i128> = offsets(&shape, &strides).into_iter().collect();
        let fits = distinct.first().zip(distinct.last()).is_none_or(|(low, high)| high - low < 30);

        let view = root.view_strided(span, DType::I32, &shape, &strides);
        prop_assert_eq!(view.is_ok(), fits);
        if let Ok(view) = view {
            let all = addresses(&view);
            prop_assert!(all.iter().min().is_none_or(|&lowest| lowest == start));
            prop_assert_eq!(view.is_contiguous(), all.windows(2).all(|pair| pair[1] == pair[0] + 4));
        }
        if let Ok(view) = root.view_strided_mut(span, DType::I32, &shape, &strides) {
            prop_assert_eq!(distinct.len(), view.len());
        }
    }

    #[test]
    fn each_operation_picks_the_elements_it_names(
        (shape, strides) in dims(any_stride()),
        (axis, start, len) in (0usize..4, 0usize..4, 0usize..4),
    ) {
        let root = Root::from_vec(vec![0i32; 200]);
        let Ok(view) = root.view_strided(root.extent(), DType::I32, &shape, &strides) else {
            return Ok(());
        };
        let Some(&size) = shape.get(axis) else {
            assert_refused!(view.narrow(axis, 0, 0), Error::BadAxis { .. });
            assert_refused!(view.flip(axis), Error::BadAxis { .. });
            return Ok(());
        };
        let between = |from, to| (to <= size).then(|| filtered(&view, axis, |i| from <= i && i < to));
        let listed = |view: Result<View<'_>, Error>| view.ok().map(|view| addresses(&view));
        prop_assert_eq!(listed(view.narrow(axis, start, len)), between(start, start + len));
        prop_assert_eq!(listed(view.select(axis, start)), between(start, start + 1));
        let halves = view.split_at(axis, start).ok().map(|(a, b)| (addresses(&a), addresses(&b)));
        prop_assert_eq!(halves, between(0, start).zip(between(start, size)));

        let flipped = view.flip(axis).unwrap();
        let mut order: Vec<usize> = (0..shape.len()).collect();
        order[..=axis].rotate_right(1);
        let fronted = view.permute(&order).unwrap();
        for index in 0..size {
            let expected = between(index, index + 1);
            prop_assert_eq!(listed(flipped.select(axis, size - 1 - index)), expected.clone());
            prop_assert_eq!(listed(fronted.select(0, index)), expected);
        }
    }

    #[test]
    fn reshape_succeeds_exactly_when_strides_can_express_it(
        (shape, strides) in dims(prop::sample::select(vec![-4, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12])),
        divisors in vec(1usize..7, 0..4),
    ) {
        let root = Root::from_vec(vec![0u8; 200]);
        let view = root.view_strided(root.extent(), DType::U8, &shape, &strides).unwrap();
        let mut target = vec![view.len()];
        for divisor in divisors {
            if target[0].is_multiple_of(divisor) {
                target[0] /= divisor;
                target.push(divisor);
            }
        }
        let all = addresses(&view);
        let step = |axis: usize| all.get(target[axis + 1..].iter().product::<usize>());
        let only_strides: Vec<isize> =
            (0..target.len()).map(|axis| step(axis).map_or(0, |next| (next - all[0]) as isize)).collect();
        let possible = offsets(&target, &only_strides).iter().zip(&all).all(|(o, a)| all[0] + o == *a);
        prop_assert_eq!(view.reshape(&target).ok().map(|view| addresses(&view)), possible.then_some(all));
    }
}

#[test]
fn nonsense_shapes_are_typed_errors() {
    let mut root = Root::from_vec(vec![0u8; 8]);
    assert_refused!(root.view(DType::U8, &[3, 3]), Error::OutOfBounds { end: 9, extent: 8, .. });
    assert_refused!(root.view(DType::U8, &[usize::MAX, 2, 0]), Error::Overflow(_));
    assert_refused!(root.view(DType::U8, &[1; 65]), Error::RankTooLarge(65));
    let all = root.extent();
    assert_refused!(root.view_strided_mut(all, DType::U8, &[2, 2], &[0, 1]), Error::Overlapping);
    assert!(root.view_strided_mut(all, DType::U8, &[2, 2], &[-1, 4]).is_ok());

    let view = root.view(DType::U8, &[2, 4]).unwrap();
    assert_refused!(view.permute(&[0, 0]), Error::BadAxis { .. });
    assert_refused!(view.permute(&[0]), Error::RankMismatch { .. });
    assert_refused!(view.narrow(1, 1, usize::MAX), Error::BadIndex { .. });
    assert_refused!(view.reshape(&[7]), Error::ElementCount { expected: 8, actual: 7 });
    assert_refused!(view.select(1, 0).unwrap().as_bytes(), Error::NotContiguous);
}
