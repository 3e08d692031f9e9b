//! The flags as clap sees them. clap only splits the command line; `Resolved` applies variables and defaults.

use clap::{Arg, ArgAction, ArgMatches, Command};

use super::{Availability, Flag, Kind, Role, groups};
use crate::{Env, Program, Resolved};

/// A command named after `role`, with all of its flags.
pub fn command(role: Role) -> Command {
    add_flags(Command::new(role.as_str()), role)
}

fn add_flags(command: Command, role: Role) -> Command {
    let program = Program::current();
    let args =
        groups(role).flat_map(|group| group.flags.iter().map(move |f| arg(f, program).help_heading(group.title)));
    command.args(args)
}

pub(super) fn arg(flag: &Flag, program: Program) -> Arg {
    let arg = Arg::new(flag.name)
        .long(flag.name)
        .short(flag.short)
        .aliases(flag.aliases)
        .value_name(flag.placeholder)
        .action(ArgAction::Append)
        .hide(flag.hidden)
        .help(help(flag, program));
    match flag.kind {
        Kind::Switch => arg.num_args(0..=1).require_equals(true).default_missing_value("true"),
        // Only these take `--key=value` as a value. Elsewhere it means that the value was left out.
        _ => arg.allow_hyphen_values(flag.name.ends_with("-arg")),
    }
}

fn help(flag: &Flag, program: Program) -> String {
    let notes = [
        flag.kind.is_repeatable().then(|| "repeatable".to_owned()),
        flag.default_in_words(program).map(|default| format!("default: {default}")),
        flag.variable.map(|variable| format!("env: {}", variable.names().join(", "))),
        matches!(flag.availability, Availability::Refused(..)).then(|| "not supported".to_owned()),
        matches!(flag.availability, Availability::Needless(_)).then(|| "not needed".to_owned()),
    ];
    notes.into_iter().flatten().fold(flag.help.to_owned(), |help, note| format!("{help} [{note}]"))
}

macro_rules! derivable_flags {
    ($name:ident, $role:expr) => {
        /// The role's flags, for use in a derived clap parser.
        #[derive(Clone)]
        pub struct $name(ArgMatches);

        impl $name {
            pub fn matches(&self) -> &ArgMatches {
                &self.0
            }

            /// Merges the flags with this process's environment and the settings files.
            pub fn resolve(&self) -> Resolved {
                Resolved::load($role, &self.0, &Env::current(), Program::current())
            }
        }

        impl clap::FromArgMatches for $name {
            fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
                Ok(Self(matches.clone()))
            }

            fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
                self.0 = matches.clone();
                Ok(())
            }
        }

        impl clap::Args for $name {
            fn augment_args(command: Command) -> Command {
                add_flags(command, $role)
            }

            fn augment_args_for_update(command: Command) -> Command {
                add_flags(command, $role)
            }
        }
    };
}

derivable_flags!(ServerFlags, Role::Server);
derivable_flags!(AgentFlags, Role::Agent);
