"""Mock cgroup hierarchies, each with the whole cores that its quota allows, or 0 for any number."""

V2 = "/ {}/fs - cgroup2 cgroup2 rw"
V1 = "/ {}/fs shared:9 - cgroup cgroup rw,cpu,cpuacct"
CFS = {"cpu.cfs_quota_us": "400", "cpu.cfs_period_us": "100"}
POD = {"fs/pod/cpu.max": "300000 100000", "fs/pod/app/cpu.max": "max 100000"}


def under(folder, files):
    return {f"{folder}/{name}": text for name, text in files.items()}


# /proc/self/cgroup, a mount's root and point and type, the files, and the cores.
CASES = [
    ("0::/", V2, {"fs/cpu.max": "max 100000"}, 0),
    ("0::/", V2, {"fs/cpu.max": "250000 100000"}, 2),
    ("0::/", V2, {"fs/cpu.max": "10000 100000"}, 1),
    ("0::/pod/app", V2, POD, 3),
    ("0::/pod/app", V2, {**POD, "fs/pod/app/cpu.max": "200000 100000", "cpu.max": "1 1"}, 2),
    ("0::/other", V2, POD, 0),
    ("0::/", r"/ {}/my\040fs - cgroup2 none rw", {"my fs/cpu.max": "5 1"}, 5),
    ("5:cpuset:/b\n4:cpu,cpuacct:/a", V1, under("fs/a", CFS), 4),
    ("4:cpuset:/a", V1, under("fs/a", CFS), 0),
    ("4:cpu:/", V1, under("fs", {**CFS, "cpu.cfs_quota_us": "-1"}), 0),
    ("4:cpu:/docker/1/job", f"/docker/1{V1[1:]}", under("fs/job", CFS), 4),
    ("4:cpu:/docker/12", f"/docker/1{V1[1:]}", under("fs", CFS), 0),
    ("", V2, {}, 0),
]


def mocked(folder, membership, mount, files):
    """The paths that stand for /proc/self/cgroup and /proc/self/mountinfo."""
    root, point, rest = mount.format(folder).split(" ", 2)
    mounts = f"1 0 8:1 / / rw - ext4 /dev/sda rw\n30 1 0:26 {root} {point} rw,nosuid {rest}"
    for name, text in {"cgroup": membership, "mountinfo": mounts, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return str(folder / "cgroup"), str(folder / "mountinfo")
