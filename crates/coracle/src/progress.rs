//! Shows fetches of the upstream programs: bars on a terminal, a few plain lines elsewhere.

use std::{
    collections::HashMap,
    io::{self, Write},
    time::Duration,
};

use coracle_components::Progress;
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressStyle};
use parking_lot::Mutex;

const SIZED: &str = "{msg:32} [{bar:24}] {bytes:>10} of {total_bytes}, {eta} left";
const UNSIZED: &str = "{spinner} {wide_msg} {elapsed}";

/// Writes to standard error only, so that the output of `coracle kubectl` stays clean.
#[derive(Default)]
pub struct FetchBars {
    screen: MultiProgress,
    bars: Mutex<HashMap<String, ProgressBar>>,
}

impl FetchBars {
    pub fn new() -> Self {
        Self::default()
    }

    fn say(&self, line: &str) {
        // A closed standard error is no reason to stop a fetch.
        let _ = self.screen.suspend(|| writeln!(io::stderr(), "{line}"));
    }
}

impl Progress for FetchBars {
    fn start(&self, item: &str, total: Option<u64>) {
        let bar = match total {
            Some(total) => ProgressBar::new(total).with_style(style(SIZED)),
            None => ProgressBar::new_spinner().with_style(style(UNSIZED)),
        };
        let bar = self.screen.add(bar);
        bar.set_message(item.to_owned());
        if let Some(earlier) = self.bars.lock().insert(item.to_owned(), bar.clone()) {
            earlier.finish_and_clear();
        } else if self.screen.is_hidden() {
            let size = total.map(|total| format!(" ({})", HumanBytes(total)));
            self.say(&format!("Fetching {item}{}", size.unwrap_or_default()));
        }
        if !self.screen.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(120));
        }
    }

    fn advance(&self, item: &str, done: u64) {
        if let Some(bar) = self.bars.lock().get(item) {
            bar.set_position(done);
        }
    }

    fn finish(&self, item: &str, succeeded: bool) {
        if let Some(bar) = self.bars.lock().remove(item) {
            bar.finish_and_clear();
        }
        if succeeded && !self.screen.is_hidden() {
            self.say(&format!("Fetched {item}"));
        }
    }

    fn note(&self, message: &str) {
        self.say(message);
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ")
}
