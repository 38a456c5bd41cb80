"""A released migration or envelope is never edited: users' databases and topics already hold what it made."""

import hashlib
from pathlib import Path

import pytest

SCHEMAS = Path(__file__).resolve().parents[2] / "schemas"

SHA256 = {
    # 0.1.0
    "0001_runs.sql": "59e7afc3295f3c252e7d41687beb58a94f1314bffde4de0eb66e4cfd3313a2a3",
    "0002_effects.sql": "27e2a5e331b759890d77a5b250dc43201832f4a098c0ceefd2628127bd891dbf",
    "0003_model_calls.sql": "05fc37a751cf29e5528e5d73a3138dd9cf4d0eca4072a963199be52048aa9244",
    "0004_schedules_and_deletion.sql": "226b7fc21321dfcf72edb8651d8e07d748a380f44c9299312c2c62df549db098",
    "command.v1.avsc": "cb642a98e1fc3d0c7f05b7a3c58cd3a20e9fdd2539c14be2da8edf3e3a2da77c",
    "event.v1.avsc": "43eaa5211e977a391694329c85046ad9e0a7c565b6ed4eaf566766750b83680e",
    "letter.v1.avsc": "ab843897e7d41113c54247d8bf674b547aed9407e22efde6926c520f33b3c543",
    "refusal.v1.avsc": "2dc041cbdc3fa00448f187e753ee0d135e53dc8359278fc389ecc7a4cebcc953",
    "result.v1.avsc": "bbbc955a85533a304c30de74f8cc8042cea4be836b3b38b81408a6924d152da9",
    "work.v1.avsc": "7cff30628bde4b3c7c08e175a7be4073341d88c191b1a313027987051fe8749b",
    # 0.2.0
    "0005_run_state.sql": "13e3167d9afc318256197698f9cd43e9cc0c099f28567958cd758aad6393220d",
    "0006_run_functions.sql": "9066689c0fe1ed5829a39cdcae571b819aadcb377ff4d43ab891855e6af3c444",
    "0007_leases.sql": "cb291e8e6034631123229540554d477ae15dbe55579c6a8b4a437519a61882fa",
    "0008_faults_and_restores.sql": "6df2b16ba752f9ed1213e0ca35c063ea6ddd93c114537fab389eb48421a8f131",
    "0009_effect_identity.sql": "3e3773b1254822650e00093bee18fca8bff4b96068282e0a8832ed1d03c85c9d",
    "0010_effect_ledger.sql": "aa8ac28052ee80f2d3119426d05371ffebfb0bbf00fccb187811b3f9157e5d4b",
    "0011_model_calls.sql": "1c6c9b9dd3cf082e6fe6bf788b625174e966fe5a40ccb116d43220cc160f224b",
    "0012_deferred_calls.sql": "0edb661651aa51b3a3cd6aba23e4f4b7e2a4294242695c5ddf15455fb3a09935",
    "0013_files.sql": "036a5a6aea11ff3170e1935df828b099b9f281a6b7968d8f10c5d7b3a18b132e",
    "0014_stats.sql": "4df080cf826d76dc5c417721b2677d3f1c4def7dabb3b57422adffba6bd2e0f6",
    "0015_sources.sql": "2178281c379fc415dbbed5f37d6dde666b52ec255890a63d2e2d8d936950d326",
    "0016_recovery.sql": "082d545a8abb3aeefc4eaea69c6fee2190aef9852fc50d14c10271050b2d447e",
    "pack.v1.avsc": "8f4ee8ad08da9e08264fd9516eb64f77d66c12dd4fccdfc32a7402916fbda584",
    "result.v2.avsc": "e3994d7c88ca0c252a1adb16a294ceed6b612d483836db8b79545e076ecc3df8",
}


@pytest.mark.parametrize("name", SHA256)
def test_a_released_file_is_unchanged(name):
    [path] = SCHEMAS.rglob(name)
    found = hashlib.sha256(path.read_text("utf-8").encode()).hexdigest()
    assert found == SHA256[name], f"{name} is released. Restore it, and add a migration or a new version beside it."
