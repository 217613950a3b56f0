//! Splits x86-64 code into instructions. It knows only the integer instructions and plain vector
//! moves that compilers put in small functions, and gives up on the rest.

/// What the patcher needs to know of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Syscall,
    Nop,
    /// `ret` or `jmp`: what follows runs only if something jumps to it.
    Exit,
    Other,
}

/// The length and role of the instruction with which `code` begins.
pub(super) fn decode(code: &[u8]) -> Option<(usize, Role)> {
    let is_prefix = |byte: &&u8| matches!(byte, 0x2e | 0x3e | 0x64 | 0x66 | 0xf2 | 0xf3);
    let (prefixes, rest) = code.split_at(code.iter().take_while(is_prefix).count());
    let (rex, rest) = match rest {
        [rex @ 0x40..=0x4f, rest @ ..] => (*rex, rest),
        _ => (0, rest),
    };
    let (opcode, operands) = match rest {
        [0x0f, second, operands @ ..] => (0x0f00 | u16::from(*second), operands),
        [first, operands @ ..] => (u16::from(*first), operands),
        [] => return None,
    };
    let wide = rex & 8 != 0;
    let word = if prefixes.contains(&0x66) && !wide { 2 } else { 4 };
    // In this group only `test` has an immediate.
    let is_test = || operands.first().is_some_and(|modrm| modrm & 0x30 == 0);
    let (has_modrm, immediate) = match opcode {
        0x00..=0x3f if opcode & 7 < 4 => (true, 0),
        0x00..=0x3f if opcode & 7 == 4 => (false, 1),
        0x00..=0x3f if opcode & 7 == 5 => (false, word),
        0x50..=0x5f | 0x90..=0x99 | 0xc3 | 0xc9 | 0x0f05 | 0x0f0b => (false, 0),
        0x6a | 0x70..=0x7f | 0xa8 | 0xb0..=0xb7 | 0xeb => (false, 1),
        0x68 | 0xa9 => (false, word),
        0xb8..=0xbf => (false, if wide { 8 } else { word }),
        0xe8 | 0xe9 | 0x0f80..=0x0f8f => (false, 4),
        0x6b | 0x80 | 0x83 | 0xc0 | 0xc1 | 0xc6 | 0x0fba => (true, 1),
        0x69 | 0x81 | 0xc7 => (true, word),
        0xf6 if is_test() => (true, 1),
        0xf7 if is_test() => (true, word),
        0x63 | 0x84..=0x8b | 0x8d | 0xd0..=0xd3 | 0xf6 | 0xf7 | 0xfe | 0xff => (true, 0),
        0x0f10..=0x0f17 | 0x0f1e | 0x0f1f | 0x0f28 | 0x0f29 | 0x0f40..=0x0f6f => (true, 0),
        0x0f7e | 0x0f7f | 0x0f90..=0x0f9f | 0x0fa3 | 0x0faf | 0x0fd6 | 0x0fef => (true, 0),
        0x0fb6 | 0x0fb7 | 0x0fbe | 0x0fbf => (true, 0),
        _ => return None,
    };
    let addressing = if has_modrm { addressing_len(operands)? } else { 0 };
    let len = code.len() - operands.len() + addressing + immediate;
    let role = match opcode {
        0x0f05 => Role::Syscall,
        0x0f1f => Role::Nop,
        0x90 if rex == 0 && !prefixes.contains(&0xf3) => Role::Nop,
        0xc3 | 0xe9 | 0xeb => Role::Exit,
        _ => Role::Other,
    };
    (len <= code.len()).then_some((len, role))
}

/// The length of a ModRM byte with its SIB byte and displacement.
fn addressing_len(operands: &[u8]) -> Option<usize> {
    let modrm = operands.first()?;
    let (mode, has_sib) = (modrm >> 6, modrm & 7 == 4);
    if mode == 3 {
        return Some(1);
    }
    let base = operands.get(usize::from(has_sib))? & 7;
    let displacement = match (mode, base) {
        (0, 5) | (2, _) => 4,
        (1, _) => 1,
        _ => 0,
    };
    Some(1 + usize::from(has_sib) + displacement)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_are_those_that_objdump_gives() {
        let instructions = "f30f1efa 4883ec58 4c89442440 64488b042528000000 41f7c1ff0f0000 f7d8 \
            f680a501000004 483d00f0ffff 488b15d64d0f00 c7042420000000 48c7c0ffffffff 4157 7764 \
            662e0f1f840000000000 6690 49bb0102030405060708 66b80100 e976ffffff 0f8701020304 b80f050000";
        for text in instructions.split_whitespace() {
            let byte = |at| u8::from_str_radix(&text[at..at + 2], 16).unwrap();
            let code: Vec<u8> = (0..text.len()).step_by(2).map(byte).collect();
            let (len, role) = decode(&[&code[..], &[0; 8]].concat()).unwrap();
            assert!(len == code.len() && role != Role::Syscall, "{text}");
            assert_eq!(decode(&code[..len - 1]), None, "{text}");
        }
    }
}
