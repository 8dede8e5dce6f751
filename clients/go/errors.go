package flotilla

import (
	"errors"
	"fmt"
)

var (
	// ErrOutcomeUnknown marks a write that may have been applied, or may yet be. After any other error it was not.
	ErrOutcomeUnknown = errors.New("flotilla: outcome unknown")
	// ErrClosed ends what is under way when the client, or the watch, lease or cache, is closed.
	ErrClosed = errors.New("flotilla: closed")
	// ErrRestored ends what began before the cluster was restored from a backup, and so may have lost writes.
	ErrRestored = errors.New("flotilla: the cluster has been restored from a backup")
	// ErrEtcd is why an endpoint that is served by etcd can't be used.
	ErrEtcd = errors.New("it is an etcd, which does not speak Flotilla's native protocol")

	errMalformed = errors.New("flotilla: the server sent a malformed frame")
)

// A ServerError is a server's refusal. errors.Is compares codes.
type ServerError struct {
	// Code is the error's number in the native protocol.
	Code    uint16
	Message string

	isOutcomeUnknown bool
}

func (e *ServerError) Error() string { return e.Message }

// Is reports whether target is a ServerError with the same code.
func (e *ServerError) Is(target error) bool {
	other, ok := target.(*ServerError)
	return ok && other.Code == e.Code
}

// The refusals that programs commonly act on.
var (
	ErrEmptyKey         = refusal(1, "etcdserver: key is not provided")
	ErrRequestTooLarge  = refusal(8, "etcdserver: request is too large")
	ErrAuthFailed       = refusal(12, "etcdserver: authentication failed, invalid user ID or password")
	ErrLeaseNotFound    = refusal(20, "etcdserver: requested lease not found")
	ErrPermissionDenied = refusal(25, "etcdserver: permission denied")
	ErrNoSpace          = refusal(30, "etcdserver: mvcc: database space exceeded")
	ErrTooManyRequests  = refusal(31, "etcdserver: too many requests")
	ErrNotAnInteger     = refusal(59, "flotilla: the value is not a decimal 64-bit integer")
	ErrCompacted        = refusal(70, "etcdserver: mvcc: required revision has been compacted")
	ErrFutureRevision   = refusal(71, "etcdserver: mvcc: required revision is a future revision")
	ErrTTLTooShort      = refusal(74, "flotilla: a time to live must be at least 100 ms")
	ErrUnsupported      = refusal(75, "flotilla: the request is not supported")
	ErrNoPrimary        = refusal(80, "etcdserver: no leader")

	errUserNameEmpty    = refusal(10, "etcdserver: user name is empty")
	errWatchRangeEmpty  = refusal(15, "mvcc: watcher range is empty")
	errResponseTooLarge = refusal(32, "flotilla: response is too large; set a limit or stream the range")
	errNotPrimary       = refusal(41, "etcdserver: not leader")
	errNotForLearner    = refusal(43, "etcdserver: rpc not supported for learner")
	errAuthNotEnabled   = refusal(58, "etcdserver: authentication is not enabled")
	errStopped          = refusal(81, "etcdserver: server stopped")
	errTimedOut         = refusal(83, "etcdserver: request timed out")
	errPrimaryLost      = refusal(84, "etcdserver: request timed out, possibly due to previous leader failure")
	errLinkLost         = refusal(85, "etcdserver: request timed out, possibly due to connection lost")
	errInvalidToken     = refusal(95, "etcdserver: invalid auth token")
)

// refusals gives a message to a watch's refusal, which has only a code.
var refusals = map[uint16]*ServerError{}

func refusal(code uint16, message string) *ServerError {
	refusals[code] = &ServerError{Code: code, Message: message}
	return refusals[code]
}

func refusalOf(code uint16) *ServerError {
	if known, ok := refusals[code]; ok {
		return known
	}
	return &ServerError{Code: code, Message: fmt.Sprintf("flotilla: refused with code %d", code)}
}

// A CompactedError ends a watch that fell behind the history that is kept. It is an ErrCompacted.
type CompactedError struct {
	// Revision is where history now starts.
	Revision int64
}

func (e *CompactedError) Error() string {
	return fmt.Sprintf("%v: history starts at revision %d", ErrCompacted, e.Revision)
}

func (e *CompactedError) Unwrap() error { return ErrCompacted }

// A connectionError ends an attempt whose connection was lost or left.
type connectionError struct {
	endpoint endpoint
	cause    error
}

func (e *connectionError) Error() string { return fmt.Sprintf("%s: %v", e.endpoint.address, e.cause) }
func (e *connectionError) Unwrap() error { return e.cause }
