package rig

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"time"
)

const (
	// WebSocket's opcodes.
	opBinary, opPing, opPong = 2, 9, 10
	// The tunnel's frame types.
	Data, Connect, End = 1, 2, 3
)

// A Tunnel is the end that dials. It keeps no windows, so it suits only short streams.
type Tunnel struct {
	connection net.Conn
	reader     *bufio.Reader
}

type Frame struct {
	Stream, Kind int64
	Payload      []byte
}

// OpenTunnel pings the gateway until the tunnel is closed.
func OpenTunnel(config *tls.Config, path string, ping time.Duration, headers ...string) (*Tunnel, error) {
	connection, err := tls.Dial("tcp", Gateway, config)
	if err != nil {
		return nil, err
	}
	head := fmt.Sprintf("GET %s HTTP/1.1\r\nHost: %s\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"+
		"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"+
		"Coracle-Tunnel-Flow: window-1\r\n", path, Gateway)
	for _, header := range headers {
		head += header + "\r\n"
	}
	io.WriteString(connection, head+"\r\n")
	tunnel := &Tunnel{connection, bufio.NewReader(connection)}
	response, err := http.ReadResponse(tunnel.reader, nil)
	if err == nil && response.StatusCode != http.StatusSwitchingProtocols {
		err = fmt.Errorf("%s: the server answered %s", path, response.Status)
	}
	if err != nil {
		tunnel.Close()
		return nil, err
	}
	go func() {
		for tunnel.write(opPing, nil) == nil {
			time.Sleep(ping)
		}
	}()
	return tunnel, nil
}

func (t *Tunnel) Close() { t.connection.Close() }

// Send takes at most 32 KiB.
func (t *Tunnel) Send(frame Frame) error {
	// Nobody reads the serial number, or the deadline that comes before data.
	numbers := []int64{0, frame.Stream, frame.Kind}
	if frame.Kind == Data {
		numbers = append(numbers, 15000)
	}
	var message []byte
	for _, number := range numbers {
		message = binary.AppendVarint(message, number)
	}
	return t.write(opBinary, append(message, frame.Payload...))
}

// Serve hands over each frame, until the tunnel ends or the server is silent for too long.
func (t *Tunnel) Serve(patience time.Duration, take func(Frame)) error {
	defer t.Close()
	for {
		t.connection.SetReadDeadline(time.Now().Add(patience))
		opcode, payload, err := t.read()
		switch {
		case err != nil:
			return err
		case opcode == opPing:
			t.write(opPong, payload)
		case opcode == opBinary:
			rest := bytes.NewBuffer(payload)
			number := func() int64 { return Must(binary.ReadVarint(rest)) }
			_, stream, kind := number(), number(), number()
			if kind == Data || kind == Connect {
				number()
			}
			take(Frame{stream, kind, rest.Bytes()})
		}
	}
}

func (t *Tunnel) write(opcode byte, payload []byte) error {
	message := []byte{0x80 | opcode, 0x80 | byte(min(len(payload), 126))}
	if len(payload) >= 126 {
		message = binary.BigEndian.AppendUint16(message, uint16(len(payload)))
	}
	mask := binary.BigEndian.AppendUint32(nil, rand.Uint32())
	message = append(message, mask...)
	for at, octet := range payload {
		message = append(message, octet^mask[at%4])
	}
	_, err := t.connection.Write(message)
	return err
}

// Coracle's frames are shorter than 64 KiB, and each is one message.
func (t *Tunnel) read() (opcode byte, payload []byte, err error) {
	var head [2]byte
	_, err = io.ReadFull(t.reader, head[:])
	length := uint16(head[1])
	if err == nil && length == 126 {
		err = binary.Read(t.reader, binary.BigEndian, &length)
	}
	if err == nil {
		payload = make([]byte, length)
		_, err = io.ReadFull(t.reader, payload)
	}
	return head[0] & 0xf, payload, err
}
