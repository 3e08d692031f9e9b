//! The directives of CoreDNS that we carry out.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::corefile::Line;
use super::{Block, Forward, Hosts, Match, Policy, Reader, Replacement, Rewrite, Target, compile, quoted};
use crate::wire::Name;

/// Of `hosts`, `forward` and `rewrite` together.
const MOST_RULES: usize = 1000;
/// These three are CoreDNS's.
const MOST_UPSTREAMS: usize = 15;
const HOSTS_TTL: u32 = 3600;
const CACHE_SECONDS: u32 = 3600;
/// Where k3s shows the ConfigMap's keys, and the nodes, to CoreDNS.
const KEYS_DIRECTORY: &str = "/etc/coredns/custom/";
const NODE_HOSTS: &str = "/etc/coredns/NodeHosts";

impl Reader<'_> {
    pub(super) fn directives(&mut self, lines: &[Line], block: &mut Block) {
        for line in lines {
            if let Err(what) = self.directive(line, block) {
                self.report(line.number, what);
            }
        }
    }

    fn directive(&mut self, line: &Line, block: &mut Block) -> Result<(), String> {
        let words = line.words();
        if matches!(words[0], "hosts" | "forward" | "rewrite") {
            self.count_rules(1)?;
        }
        match words.as_slice() {
            ["hosts", arguments @ ..] => block.hosts.push(self.hosts(line, arguments)?),
            ["forward", zone, upstreams @ ..] if !upstreams.is_empty() => {
                let forward = self.forward(line, upstreams, !block.zones.is_empty())?;
                let zones = zones(zone)?;
                let copies = zones.len().saturating_sub(1);
                self.count_rules(copies)?;
                self.count_names(copies * forward.except.len())?;
                block.forwards.extend(zones.into_iter().map(|zone| Forward { zone, ..forward.clone() }));
            }
            ["forward", ..] => return Err("forward needs a zone and at least one address".to_owned()),
            ["rewrite", arguments @ ..] => {
                let inside = line.block.iter().flat_map(Line::words);
                let rule = rewrite(&arguments.iter().copied().chain(inside).collect::<Vec<_>>())?;
                // Each pattern costs the server as much as a rule. The usual two are free.
                self.count_rules((rule.answer_names.len() + rule.answer_values.len()).saturating_sub(2))?;
                block.rewrites.push(rule);
            }
            ["cache"] | ["cache", _] => {
                block.cache_seconds = Some(words.get(1).map_or(Ok(CACHE_SECONDS), |word| seconds(word))?);
                self.no_options(line);
            }
            // We always do what these ask for.
            ["errors" | "loop" | "loadbalance"]
            | ["errors", "stdout"]
            | ["loadbalance", "round_robin"]
            | ["reload", ..] => {
                self.no_options(line);
            }
            [name @ ("cache" | "errors" | "loop" | "loadbalance"), ..] => {
                return Err(format!("these arguments of {name} are not supported"));
            }
            _ => return Err(format!("the directive {} is not supported", quoted(words[0]))),
        }
        Ok(())
    }

    fn count_rules(&mut self, more: usize) -> Result<(), String> {
        self.rules += more;
        if self.rules > MOST_RULES {
            return Err(format!("there may be at most {MOST_RULES} hosts, forward and rewrite directives"));
        }
        Ok(())
    }

    fn zones_or_all(&mut self, words: &[&str]) -> Result<Vec<String>, String> {
        let mut all = Vec::new();
        for word in if words.is_empty() { &["."] } else { words } {
            let zones = zones(word)?;
            self.count_names(zones.len())?;
            all.extend(zones);
        }
        Ok(all)
    }

    fn no_options(&mut self, line: &Line) {
        line.block.iter().for_each(|option| self.report(option.number, unsupported_option(line, option)));
    }

    fn hosts(&mut self, line: &Line, arguments: &[&str]) -> Result<Hosts, String> {
        let zones = self.zones_or_all(arguments.get(1..).unwrap_or_default())?;
        let mut hosts =
            Hosts { zones, entries: Vec::new(), nodes: false, ttl: HOSTS_TTL, reverse: true, fallthrough: Vec::new() };
        match arguments.first().copied() {
            None | Some("/dev/null" | "/etc/hosts") => {}
            Some(NODE_HOSTS) => hosts.nodes = true,
            Some(file) => self.hosts_file(line, file, &mut hosts),
        }
        for option in &line.block {
            let outcome = match option.words().as_slice() {
                ["fallthrough", zones @ ..] => self.zones_or_all(zones).map(|zones| hosts.fallthrough = zones),
                ["ttl", word] => seconds(word).map(|ttl| hosts.ttl = ttl),
                ["no_reverse"] => {
                    hosts.reverse = false;
                    Ok(())
                }
                ["reload", _] => Ok(()),
                words => self
                    .count_names(words.len() - 1)
                    .and_then(|()| host_entries(words))
                    .map(|entries| hosts.entries.extend(entries)),
            };
            outcome.unwrap_or_else(|what| self.report(option.number, what));
        }
        Ok(hosts)
    }

    fn hosts_file(&mut self, line: &Line, file: &str, hosts: &mut Hosts) {
        let Some((key, text)) = file.strip_prefix(KEYS_DIRECTORY).and_then(|key| self.data.get_key_value(key)) else {
            let what = format!(
                "the file {} is not read; list its entries in the block, or in a key of this ConfigMap",
                quoted(file)
            );
            return self.report(line.number, what);
        };
        self.used.insert(key);
        let corefile = std::mem::replace(&mut self.key, key);
        for (index, entry) in text.trim_start_matches('\u{feff}').lines().enumerate() {
            let words: Vec<&str> = entry.split('#').next().unwrap_or_default().split_whitespace().collect();
            if let Err(what) = self.count_names(words.len().saturating_sub(1).max(1)) {
                self.report(index + 1, what);
                break;
            }
            match host_entries(&words) {
                Ok(entries) => hosts.entries.extend(entries),
                Err(what) => self.report(index + 1, what),
            }
        }
        self.key = corefile;
    }

    fn forward(&mut self, line: &Line, upstreams: &[&str], in_server_block: bool) -> Result<Forward, String> {
        let target = match upstreams {
            ["/etc/resolv.conf"] => Target::Host,
            _ if upstreams.len() > MOST_UPSTREAMS => {
                return Err(format!("forward takes at most {MOST_UPSTREAMS} addresses"));
            }
            _ => {
                let addresses: Vec<SocketAddr> =
                    upstreams.iter().map(|word| upstream(word)).collect::<Result<_, _>>()?;
                // In CoreDNS's pod, 127.0.0.1 is CoreDNS: that is how a block hands a rewritten name to the main one.
                let is_us = |address: &SocketAddr| {
                    let ip = address.ip();
                    address.port() == 53 && (self.dns_addresses.contains(&ip) || ip == IpAddr::from([127, 0, 0, 1]))
                };
                if in_server_block && addresses.iter().all(is_us) { Target::Own } else { Target::Servers(addresses) }
            }
        };
        let mut forward =
            Forward { zone: String::new(), except: Vec::new(), target, policy: Policy::Random, force_tcp: false };
        for option in &line.block {
            match (option.words().as_slice(), &forward.target) {
                (["except", names @ ..], _) if !names.is_empty() => forward.except.extend(self.zones_or_all(names)?),
                (["prefer_udp"], _) | (["policy", "sequential"], Target::Host) => {}
                (["force_tcp"], Target::Servers(_)) => forward.force_tcp = true,
                (["policy", "random"], Target::Servers(_)) => forward.policy = Policy::Random,
                (["policy", "round_robin"], Target::Servers(_)) => forward.policy = Policy::RoundRobin,
                (["policy", "sequential"], Target::Servers(_)) => forward.policy = Policy::Sequential,
                _ => self.report(option.number, unsupported_option(line, option)),
            }
        }
        Ok(forward)
    }
}

fn unsupported_option(line: &Line, option: &Line) -> String {
    format!("the option {} of {} is not supported", quoted(&option.words.join(" ")), line.words[0])
}

fn seconds(word: &str) -> Result<u32, String> {
    let seconds = word.parse::<u16>().ok().filter(|seconds| *seconds > 0);
    seconds.map(u32::from).ok_or_else(|| format!("{} is no number of seconds from 1 to 65535", quoted(word)))
}

fn upstream(word: &str) -> Result<SocketAddr, String> {
    let bare = word.strip_prefix("dns://").unwrap_or(word);
    let address = bare.parse().or_else(|_| bare.trim_matches(['[', ']']).parse().map(|ip| SocketAddr::new(ip, 53)));
    address.map_err(|_| {
        format!("cannot forward to {}: only plain DNS to ADDRESS[:PORT], or /etc/resolv.conf alone", quoted(word))
    })
}

fn host_entries(words: &[&str]) -> Result<Vec<(String, IpAddr)>, String> {
    let [first, names @ ..] = words else { return Ok(Vec::new()) };
    let address = first.parse::<IpAddr>().ok().filter(|_| !names.is_empty());
    let address =
        address.ok_or_else(|| format!("{} is neither an option of hosts nor an address with names", quoted(first)))?;
    names.iter().map(|name| Ok((domain_name(name)?, address.to_canonical()))).collect()
}

fn domain_name(word: &str) -> Result<String, String> {
    let plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    Name::parse(word)
        .filter(|_| plain)
        .map(|name| name.to_string())
        .ok_or_else(|| format!("{} is no domain name", quoted(word)))
}

/// A name, or the reverse zones of an address range.
pub(super) fn zones(word: &str) -> Result<Vec<String>, String> {
    let Ok(range) = word.parse::<IpNet>() else { return Ok(vec![domain_name(word)?]) };
    let bits = if range.addr().is_ipv4() { 8 } else { 4 };
    let length = range.prefix_len().next_multiple_of(bits);
    let reverse = |part: IpNet| {
        let (digits, suffix): (Vec<String>, _) = match part.network() {
            IpAddr::V4(v4) => (v4.octets().map(|octet| format!("{octet}.")).into(), "in-addr.arpa."),
            IpAddr::V6(v6) => {
                (format!("{:032x}", v6.to_bits()).chars().map(|digit| format!("{digit}.")).collect(), "ip6.arpa.")
            }
        };
        digits.into_iter().take(usize::from(length / bits)).rev().collect::<String>() + suffix
    };
    Ok(range.subnets(length).into_iter().flatten().map(reverse).collect())
}

fn rewrite(words: &[&str]) -> Result<Rewrite, String> {
    let (go_on, words) = match words {
        ["continue", rest @ ..] => (true, rest),
        ["stop", rest @ ..] | rest => (false, rest),
    };
    let (matching, from, to, mut answers) = match words {
        ["name", from, to] => (Match::Exact, from, to, &[][..]),
        ["name", "exact", from, to, rest @ ..] => (Match::Exact, from, to, rest),
        ["name", "prefix", from, to, rest @ ..] => (Match::Prefix, from, to, rest),
        ["name", "suffix", from, to, rest @ ..] => (Match::Suffix, from, to, rest),
        ["name", "substring", from, to, rest @ ..] => (Match::Substring, from, to, rest),
        ["name", "regex", from, to, rest @ ..] => (Match::Regex, from, to, rest),
        _ => {
            return Err("of rewrite, only `name [exact|prefix|suffix|substring|regex] FROM TO` is supported".to_owned());
        }
    };
    let question = match matching {
        Match::Regex => regex(from, to)?,
        Match::Exact => Replacement { from: domain_name(from)?, to: domain_name(to)? },
        _ => Replacement { from: with_last_dot(from), to: with_last_dot(to) },
    };
    let mut rule =
        Rewrite { matching, question, go_on, answer_auto: false, answer_names: Vec::new(), answer_values: Vec::new() };
    while !answers.is_empty() {
        answers = match answers.strip_prefix(&["answer"]).unwrap_or(answers) {
            ["auto", rest @ ..] => {
                rule.answer_auto = true;
                rest
            }
            [place @ ("name" | "value"), from, to, rest @ ..] => {
                if *place == "name" { &mut rule.answer_names } else { &mut rule.answer_values }.push(regex(from, to)?);
                rest
            }
            _ => {
                return Err(
                    "after a rewrite comes `answer auto`, `answer name FROM TO` or `answer value FROM TO`".to_owned()
                );
            }
        };
    }
    Ok(rule)
}

fn regex(from: &str, to: &str) -> Result<Replacement, String> {
    let groups =
        compile(from).map_err(|error| format!("{} is no regular expression: {error}", quoted(from)))?.captures_len();
    let mut used = to.split('{').skip(1).filter_map(|piece| piece.split_once('}')?.0.parse::<usize>().ok());
    match used.find(|group| *group >= groups) {
        Some(group) => Err(format!("{} has no group {{{group}}}", quoted(from))),
        None => Ok(Replacement { from: from.to_owned(), to: with_last_dot(to) }),
    }
}

/// CoreDNS treats even a prefix or a substring so.
fn with_last_dot(word: &str) -> String {
    format!("{}.", word.strip_suffix('.').unwrap_or(word).to_ascii_lowercase())
}
