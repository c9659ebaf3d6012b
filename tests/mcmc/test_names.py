"""Escaping of the spec's names."""

from hypothesis import assume, given
from hypothesis import strategies as st

from bayesppl.mcmc.names import pymc_name, spec_name


@given(st.text(st.sampled_from("%2Ff/:~_<>dim0a\\é\n"), min_size=1) | st.text(min_size=1))
def test_name_escaping_round_trip(name):
    assume(name.isprintable() or "\n" in name)
    assert spec_name(pymc_name(name)) == name
