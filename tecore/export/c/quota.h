/* A container's CPU quota, which OpenMP does not know of. Threads beyond it would be stopped in
 * turn, and hold up the others. */

/* Libraries from tecore 0.2.0 and before lack it. */
__attribute__((weak)) void tecore_set_quota(int64_t cores);

static inline int tecore_is_listed_(const char *list, const char *word) {
  char items[1024], wanted[32];
  snprintf(items, sizeof items, ",%.1000s,", list);
  snprintf(wanted, sizeof wanted, ",%.20s,", word);
  return strstr(items, wanted) != NULL;
}

/* mountinfo writes a space as \040. */
static inline void tecore_unescape_(char *path) {
  const char *from = path;
  for (unsigned code; *from; path++) {
    int is_escape = *from == '\\' && strlen(from) > 3 && sscanf(from + 1, "%3o", &code) == 1;
    *path = is_escape ? (char)code : *from;
    from += is_escape ? 4 : 1;
  }
  *path = 0;
}

/* The file's word at `index` as a number, or 0. */
static inline long tecore_number_in_(const char *folder, const char *name, int index) {
  char path[2100];
  long numbers[2] = {0, 0};
  snprintf(path, sizeof path, "%.2047s/%.30s", folder, name);
  FILE *file = fopen(path, "re");
  if (!file) return 0;
  int count = fscanf(file, "%ld %ld", &numbers[0], &numbers[1]);
  fclose(file);
  return index < count ? numbers[index] : 0;
}

/* The least of `cores` and the quotas of a group and of its ancestors within one mount. */
static inline long tecore_quota_under_(const char *point, const char *group, long cores) {
  char folder[2048];
  snprintf(folder, sizeof folder, "%.1023s%.1023s", point, group);
  for (char *end = strchr(folder, 0); end && end >= folder + strlen(point);
       end = strrchr(folder, '/')) {
    *end = 0;
    long quota = tecore_number_in_(folder, "cpu.max", 0);
    long period = tecore_number_in_(folder, "cpu.max", 1);
    if (!quota) {
      quota = tecore_number_in_(folder, "cpu.cfs_quota_us", 0);
      period = tecore_number_in_(folder, "cpu.cfs_period_us", 0);
    }
    if (quota > 0 && period > 0 && (!cores || quota / period < cores))
      cores = quota < period ? 1 : quota / period;
  }
  return cores;
}

/* The same for each mount of a group's hierarchy. Version 2's has no list of controllers. */
static inline long tecore_quota_of_(const char *group, int is_version_2, const char *mountinfo,
                                    long cores) {
  char line[4096], root[1024], point[1024], type[16], options[1024];
  FILE *mounts = fopen(mountinfo, "re");
  while (mounts && fgets(line, sizeof line, mounts)) {
    const char *rest = strstr(line, " - ");
    if (!rest || sscanf(line, "%*s %*s %*s %1023s %1023s", root, point) != 2) continue;
    if (sscanf(rest, " - %15s %*s %1023s", type, options) != 2) continue;
    if (strcmp(type, is_version_2 ? "cgroup2" : "cgroup")) continue;
    if (!is_version_2 && !tecore_is_listed_(options, "cpu")) continue;
    tecore_unescape_(root);
    tecore_unescape_(point);
    size_t length = strcmp(root, "/") ? strlen(root) : 0;
    if (!strncmp(group, root, length) && (!group[length] || group[length] == '/'))
      cores = tecore_quota_under_(point, group + length, cores);
  }
  if (mounts) fclose(mounts);
  return cores;
}

/* In whole cores, or 0 if there is none. */
static inline long tecore_quota_(const char *membership, const char *mountinfo) {
  char line[2048], controllers[256], group[1024];
  long cores = 0;
  FILE *groups = fopen(membership, "re");
  while (groups && fgets(line, sizeof line, groups)) {
    if (sscanf(line, "0::%1023[^\n]", group) == 1)
      cores = tecore_quota_of_(group, 1, mountinfo, cores);
    else if (sscanf(line, "%*d:%255[^:]:%1023[^\n]", controllers, group) == 2 &&
             tecore_is_listed_(controllers, "cpu"))
      cores = tecore_quota_of_(group, 0, mountinfo, cores);
  }
  if (groups) fclose(groups);
  return cores;
}

__attribute__((constructor)) static void tecore_apply_quota_(void) {
  int before = errno;
  if (tecore_set_quota) tecore_set_quota(tecore_quota_("/proc/self/cgroup", "/proc/self/mountinfo"));
  errno = before;
}
