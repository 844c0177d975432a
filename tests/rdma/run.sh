#!/usr/bin/env bash
# Runs the transfer tests over real verbs: Soft-RoCE in a QEMU guest with no network. Arguments go
# to pytest. Needs x86-64 Debian, and no root: packages are unpacked here, not installed.
set -euo pipefail
cd "$(dirname "$0")/../.."

python=$(realpath --no-symlinks "${VENV:-.venv}/bin/python")
tools=$PWD/.venv-rdma
root=$tools/root
packages="qemu-system-x86 busybox-static ibverbs-providers iproute2 kmod"
modules="virtio_pci 9pnet_virtio 9p overlay crc32_generic ib_uverbs rdma_rxe veth bridge sch_tbf"
export LD_LIBRARY_PATH=$root/usr/lib/x86_64-linux-gnu PATH=$root/usr/bin:$PATH

fail() { echo "$0: $1" >&2; exit 2; }
kmod_as() { (exec -a "$1" kmod "${@:2}"); }

unpack() {
  local apt=(-qq -o "Dir::State::Lists=$tools/lists" -o "Dir::Cache=$tools/cache"
    -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)")
  rm -rf "$tools"
  mkdir -p "$tools"/{lists/partial,cache/archives/partial,initramfs/modules} "$root"/usr/{bin,sbin,lib}
  ln -s usr/{bin,sbin,lib} "$root"
  apt-get "${apt[@]}" update
  local image missing
  image=$(apt-cache "${apt[@]}" depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}') ||
    fail "the guest's kernel is Debian's linux-image-amd64, which apt does not list here."
  # shellcheck disable=SC2086
  missing=$(apt-get "${apt[@]}" install --simulate --no-install-recommends $packages | awk '/^Inst/ {print $2}')
  # shellcheck disable=SC2086
  (cd "$tools/cache" && apt-get "${apt[@]}" download $image $missing)
  for package in "$tools"/cache/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar --extract --keep-directory-symlink --directory "$root"
  done

  local release=${image#linux-image-} count=100
  kmod_as depmod --basedir "$root" "$release"
  # shellcheck disable=SC2086
  for module in $(kmod_as modprobe --dirname "$root" --set-version "$release" --show-depends --all $modules |
    awk '/^insmod/ && !seen[$2]++ {print $2}'); do
    cp "$module" "$tools/initramfs/modules/$((count++))-${module##*/}"
  done
  cp "$(command -v busybox)" "$tools/initramfs"
  mv "$root/boot/vmlinuz-$release" "$tools/kernel"
  rm -rf "$tools"/{lists,cache} "$root/usr/lib/modules"
  echo "$packages $modules" >"$tools/.pins"
}

[ -x "$python" ] || fail "$python is missing. Run: make test-rdma"
[ "$(dpkg --print-architecture)" = amd64 ] || fail "this needs Debian on x86-64."
[ "$packages $modules" = "$(cat "$tools/.pins" 2>/dev/null)" ] || unpack

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r "$tools/initramfs" "$scratch"
cp tests/rdma/init "$scratch/initramfs"
printf 'cd %q && exec tests/rdma/guest.sh' "$PWD" >"$scratch/initramfs/command"
printf ' %q' "$python" "$@" >>"$scratch/initramfs/command"
(cd "$scratch/initramfs" && find . | busybox cpio -o -H newc >../initrd 2>/dev/null)
"$python" -m compileall -q kvtransfer pdrouter tests/{kvtransfer,support}  # An emulated CPU would take minutes.

# Without the CPU's own virtualization, /dev/kvm may open and yet not run a stock kernel.
accelerators=(-accel tcg)
if grep -qwE 'vmx|svm' /proc/cpuinfo; then accelerators=(-accel kvm -accel tcg); fi

# The flags for the CPU and the kernel turn off what is slow to emulate.
# The guest reads this machine's files, and writes only its exit status, to the second serial port.
timeout --foreground 3600 qemu-system-x86_64 "${accelerators[@]}" -cpu max,la57=off,erms=off,smap=off -smp 1 -m 3072 \
  -nodefaults -nic none -display none -no-reboot -serial stdio -serial "file:$scratch/status" \
  -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
  -virtfs "local,path=$root,mount_tag=packages,security_model=none,readonly=on" \
  -kernel "$tools/kernel" -initrd "$scratch/initrd" \
  -append "console=ttyS0 loglevel=2 panic=-1 mitigations=off cryptomgr.notests init_on_alloc=0 norandmaps pdrouter.rdma_guest" </dev/null
status=$(tr -dc 0-9 <"$scratch/status")
exit "${status:?the guest stopped before the tests ended}"
