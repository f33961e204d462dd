use memra_core::Device;
use memra_core::testing::on_every_pair;
use memra_pp::{Contexts, Error, Placement};

#[test]
fn each_cpu_is_a_device_of_its_own_and_the_head_is_primary() {
    let placement = Placement::parse("cpu, cpu,cpu", Contexts::Shared).unwrap();
    assert_eq!(placement.census().unwrap().devices().len(), 3);
    assert_eq!(placement.primary(), placement.stages()[0].device());
}

#[test]
fn a_list_that_names_no_device_says_which_word() {
    for (list, word) in [("cpu,gpu", "gpu"), ("0,,1", ""), ("-1", "-1"), ("", "")] {
        let refused = Placement::parse(list, Contexts::Shared);
        assert!(matches!(refused, Err(Error::UnknownDevice(said)) if said == word));
    }
    assert!(matches!(Placement::parse("9999", Contexts::Shared), Err(Error::Device(_))));
    assert!(matches!(
        Placement::parse(&"0,".repeat(2000), Contexts::Shared),
        Err(Error::OutOfRange { .. })
    ));
    assert!(matches!(Placement::new(&[]), Err(Error::OutOfRange { .. })));
}

on_every_pair! {
    fn stages_on_one_device_have_their_own_streams_and_are_counted_once(rig) {
        let [a, b] = rig.devices() else { unreachable!() };
        let placement = Placement::new(&[a.clone(), b.clone(), b.clone()]).unwrap();
        let [_, second, third] = placement.stages() else { unreachable!() };
        assert_ne!(second.enter().unwrap().stream().id(), third.stream().id());
        let census = placement.census().unwrap();
        assert_eq!(census.devices(), rig.devices());
        let (there, back) = (a.can_access_peer(b).unwrap(), b.can_access_peer(a).unwrap());
        assert_eq!(census.peer_access(), [[true, there], [back, true]]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_entering_a_stage_binds_its_context_and_leaving_restores_the_callers() {
    let shared = Placement::parse("0,0", Contexts::Shared).unwrap();
    assert_eq!(shared.census().unwrap().devices(), [Device::cuda(0).unwrap()]);
    let placement = Placement::parse("0,0", Contexts::Separate).unwrap();
    let [outer, inner] = placement.stages() else { unreachable!() };
    let current = || {
        let mut context = std::ptr::null_mut();
        unsafe { cudarc::driver::sys::cuCtxGetCurrent(&mut context).result().unwrap() };
        Some(context.cast())
    };
    let _caller = outer.enter().unwrap();
    let entered = inner.enter().unwrap();
    assert_eq!(current(), entered.stream().device().raw_context());
    assert_ne!(current(), outer.device().raw_context());
    drop(entered);
    assert_eq!(current(), outer.device().raw_context());
}
