import pytest

from pairing.builtin.architecture import PRESETS
from pairing.builtin.preflight import check_model, sites
from pairing.config.job import Job
from pairing.errors import UsageError
from pairing.probe.faults import parse_fault
from pairing.probe.keys import Phase, ProbeKey
from tests.support.training import Spy, train_job


def test_a_spec_aims_at_its_pattern_range_and_first_micro_batch():
    fault = parse_fault(" Site=layers.*.mlp, PHASE=Backward, step=2..3, ")
    key = ProbeKey(2, 0, Phase.BACKWARD, "layers.3.mlp", 0, 5)
    assert fault.aims_at(key) and fault.aims_at(key._replace(step=3, rank=0))
    for other in ({"step": 4}, {"micro_batch": 1}, {"site": "layers.3"}, {"phase": Phase.FORWARD}):
        assert not fault.aims_at(key._replace(**other))


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ("phase=forward", "a site is needed"),
        ("site=head,colour=red", "the fields are site, phase"),
        ("site=head,phase=sideways", "init, input, forward"),
        ("site=head,step=5..3", "range such as 3..5"),
        ("op=aten.silu.default,step=3", "drop step="),
        ("op=torch.nn.functional.silu", "such as aten.silu.default"),
        ("op=silu,rank=2", "ranks are 0 to 1"),
        ("site=head,rate=0", "above 0"),
        ("site=head,rate=0.1,elements=3", "not both"),
        ("site=head,kind=scale", "factor"),
        ("site=head,kind=scale,factor=1", "other than 1"),
        ("site=head,kind=nan,bit=3", "flips no bits"),
        ("site=layers.9.mlp", r"layers.N.mlp.*N is 0 to 3"),
        ("site=loss,phase=backward", "no such site"),
        ("site=head,rank=2", "ranks are 0 to 1"),
        ("site=head,step=6", "steps 1 to 5"),
        ("site=head,step=0", "init is step 0"),
        ("site=norm.weight,phase=init,step=1", "init is step 0"),
        ("site=head,micro_batch=1", "use 0 to 0"),
        ("site=head,occurrence=1", "use 0 to 0"),
        ("site=head,bit=16", "bit=0 to 15"),
        ("site=head.weight,phase=gradient,bit=32", "bit=0 to 31"),
        ("site=tokens,phase=input,kind=nan", "integers"),
    ],
)
def test_a_spec_that_can_never_strike_is_refused_with_the_choices(spec, said):
    with pytest.raises(UsageError, match=said):
        check_model(Job(tp=2, steps=5, dtype="bfloat16", inject=[spec]), PRESETS["tiny"])


def test_the_sites_on_offer_are_those_that_the_job_probes():
    train_job(Job(steps=1, seq_len=4), tap=(spy := Spy()))
    assert {(key.phase, key.site) for key in spy.shapes} == set(sites(PRESETS["tiny"]))
