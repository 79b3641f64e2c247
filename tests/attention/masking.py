"""A check that the tests of every cache format share."""

import itertools

import numpy as np

from tecore import reference


def check_masked_rows(batch, attend, same_bits):
    """Spoil keys and values that some of a request's queries see. `attend` reads the batch anew."""
    clean, given = attend(), (batch.key.copy(), batch.value.copy())
    for poison in np.nan, np.inf:
        sees = np.zeros(len(clean), bool)
        for slots, (start, stop) in zip(batch.slots, itertools.pairwise(batch.starts), strict=True):
            positions = np.arange(len(slots) - (stop - start), len(slots))
            oldest = [positions[0] - batch.window + 1] if batch.window else []
            for spoilt in *oldest, positions[-2]:
                batch.key[slots[spoilt], :, 1] = batch.value[slots[spoilt], :, 2] = poison
                behind = positions - spoilt
                sees[start:stop] |= (behind >= 0) & (behind < (batch.window or len(slots)))
        out = attend()
        assert sees.any()
        assert not sees.all()
        if np.isnan(poison):
            assert np.isnan(out[sees].astype(np.float32)).all()
        if same_bits:
            reference.check_equal(out[~sees], clean[~sees])
        else:
            got, wanted = (each[~sees].astype(np.float32) for each in (out, clean))
            np.testing.assert_allclose(got, wanted, rtol=2**-7, atol=2e-3)
        batch.key[...], batch.value[...] = given
