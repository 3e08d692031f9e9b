//! Process 1 of every pod: holds its namespaces open, reaps orphans, and exits when told to.
//!
//! `build.rs` compiles this with no C library, so that it is the only file in its image.

#![no_std]
#![no_main]

use core::arch::{asm, global_asm};

const SIGINT: usize = 2;
const SIGTERM: usize = 15;
const SIGCHLD: usize = 17;
const SIG_BLOCK: usize = 0;
const WNOHANG: usize = 1;
const ANY_CHILD: usize = usize::MAX;

#[cfg(target_arch = "x86_64")]
mod call {
    pub const SIGPROCMASK: usize = 14;
    pub const WAIT4: usize = 61;
    pub const SIGTIMEDWAIT: usize = 128;
    pub const EXIT_GROUP: usize = 231;
}

#[cfg(target_arch = "aarch64")]
mod call {
    pub const EXIT_GROUP: usize = 94;
    pub const SIGPROCMASK: usize = 135;
    pub const SIGTIMEDWAIT: usize = 137;
    pub const WAIT4: usize = 260;
}

// The kernel jumps here; a call gives `run` the stack alignment that a function expects.
#[cfg(target_arch = "x86_64")]
global_asm!(".globl _start", "_start:", "call {}", sym run);
#[cfg(target_arch = "aarch64")]
global_asm!(".globl _start", "_start:", "bl {}", sym run);

/// # Safety
/// Every argument that the call takes as a pointer must be null or valid.
unsafe fn syscall(number: usize, a: usize, b: usize, c: usize, d: usize) -> isize {
    let result;
    // SAFETY: the kernel's calling convention, with every register that it overwrites named.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
            lateout("rcx") _, lateout("r11") _, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c, in("x3") d,
            options(nostack));
    }
    result
}

extern "C" fn run() -> ! {
    static SIGNALS: u64 = 1 << (SIGINT - 1) | 1 << (SIGTERM - 1) | 1 << (SIGCHLD - 1);
    let (signals, size) = (&raw const SIGNALS as usize, size_of::<u64>());
    // SAFETY: the only pointer passed is to `SIGNALS`, which the kernel only reads.
    unsafe {
        // Process 1 is never sent a signal that it has no handler for, unless it blocks it.
        syscall(call::SIGPROCMASK, SIG_BLOCK, signals, 0, size);
        loop {
            while syscall(call::WAIT4, ANY_CHILD, 0, WNOHANG, 0) > 0 {}
            if let SIGINT | SIGTERM = syscall(call::SIGTIMEDWAIT, signals, 0, 0, size) as usize {
                exit(0);
            }
        }
    }
}

fn exit(status: usize) -> ! {
    loop {
        // SAFETY: takes no pointer.
        unsafe { syscall(call::EXIT_GROUP, status, 0, 0, 0) };
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    exit(1)
}
